//! Reads the calling thread's CPython frames, from inside `malloc`.
//!
//! The public way, `PyEval_GetFrame`, allocates and needs the interpreter's lock, which ctypes drops
//! around every call. So this follows the thread's own frames directly; they cannot change meanwhile.

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use plateau_tracer::mix;
use plateau_tracer::origin::Interpreted;
use plateau_tracer::table::{Frame, Language, StackId, Stacks};

use crate::symbols::{address, function};

/// More than Python's own limit on recursion.
const DEPTH: usize = 1024;
/// The function that every import goes through, and its file. Its code lasts as long as the interpreter.
const IMPORT: [&str; 2] = ["_find_and_load", "<frozen importlib._bootstrap>"];
static IMPORT_CODE: AtomicUsize = AtomicUsize::new(0);

/// Byte offsets in the interpreter's private structures, from its headers for 64-bit builds.
#[derive(Clone, Copy)]
struct Layout {
    /// From the thread state to its current frame, by one pointer or two.
    to_frame: (usize, Option<usize>),
    previous: usize,
    code: usize,
    /// The address of the instruction. Where frames are objects it is its index, in 32 bits, and they know their line.
    instruction: usize,
    is_object: bool,
    /// Where the characters of an ASCII string begin. Other strings have more header.
    ascii: usize,
    wide: usize,
}

fn layout(minor: u32) -> Option<Layout> {
    let old = Layout {
        to_frame: (24, None),
        previous: 24,
        code: 32,
        instruction: 104,
        is_object: true,
        ascii: 48,
        wide: 72,
    };
    let new = Layout {
        to_frame: (72, None),
        previous: 8,
        code: 0,
        instruction: 56,
        is_object: false,
        ascii: 40,
        wide: 56,
    };
    match minor {
        8 | 9 => Some(old),
        10 => Some(Layout { instruction: 96, ..old }),
        11 => {
            Some(Layout { to_frame: (56, Some(8)), previous: 48, instruction: 56, is_object: false, ..old })
        }
        12 => Some(Layout { to_frame: (56, Some(0)), ..new }),
        13..=15 => Some(new),
        _ => None,
    }
}

struct Python {
    layout: Layout,
    is_initialized: extern "C" fn() -> c_int,
    thread_state: extern "C" fn() -> usize,
    frame_line: extern "C" fn(usize) -> c_int,
    code_line: extern "C" fn(usize, c_int) -> c_int,
    code_type: usize,
    /// Offsets in a code object.
    file: usize,
    name: usize,
    bytecode: usize,
}

static PYTHON: OnceLock<Python> = OnceLock::new();

/// # Safety
/// There must be a `T` at the address.
unsafe fn read<T>(address: usize) -> T {
    // SAFETY: the caller keeps this function's contract, which covers this use.
    unsafe { (address as *const T).read() }
}

/// If this version can be read, the function at which native frames stop saying anything.
pub fn start(minor: u32) -> Option<usize> {
    const BASIC_SIZE: usize = 32;
    const MEMBERS: usize = 240;
    const MEMBER_SIZE: usize = 40;
    const MEMBER_OFFSET: usize = 16;
    // SAFETY: these are the documented signatures, and `PyTypeObject` and `PyMemberDef` are public layouts.
    let python = unsafe {
        let (layout, code_type) = (layout(minor)?, address(c"PyCode_Type")?);
        let members = || {
            (read::<usize>(code_type + MEMBERS)..)
                .step_by(MEMBER_SIZE)
                .take_while(|member| read::<usize>(*member) != 0)
        };
        let offset = |name: &CStr| {
            members()
                .find(|member| CStr::from_ptr(read(*member)) == name)
                .map(|member| read(member + MEMBER_OFFSET))
        };
        Python {
            layout,
            is_initialized: function(address(c"Py_IsInitialized"))?,
            thread_state: function(address(c"PyGILState_GetThisThreadState"))?,
            frame_line: function(address(c"PyFrame_GetLineNumber"))?,
            code_line: function(address(c"PyCode_Addr2Line"))?,
            code_type,
            file: offset(c"co_filename")?,
            name: offset(c"co_name")?,
            bytecode: read(code_type + BASIC_SIZE),
        }
    };
    PYTHON.get_or_init(|| python);
    address(c"_PyEval_EvalFrameDefault")
}

pub fn can_be_read() -> bool {
    PYTHON.get().is_some()
}

#[inline]
fn running() -> Option<&'static Python> {
    PYTHON.get().filter(|python| (python.is_initialized)() != 0)
}

#[inline(always)]
pub fn key() -> Interpreted {
    let (mut key, import) = (Interpreted::default(), IMPORT_CODE.load(Relaxed));
    let Some(python) = running() else { return key };
    let mut is_statement = false;
    python.visit_frames(|frame, code| {
        // SAFETY: the frame is running.
        let own = unsafe { python.key(frame, code) };
        if is_statement {
            key.import = own;
            return false;
        }
        (key.frames, is_statement) = (mix(key.frames, own), code == import);
        true
    });
    Interpreted { import: key.import | u64::from(is_statement), ..key }
}

pub fn capture(stacks: &Stacks, only_outside_import: bool) -> StackId {
    running().map_or(StackId::default(), |python| python.capture(stacks, only_outside_import))
}

/// The interpreter's own start counts too.
pub fn is_importing() -> bool {
    PYTHON.get().is_some() && (running().is_none() || key().import != 0)
}

impl Python {
    /// Gives `visit` each of the calling thread's frames and its code, innermost first, until it answers false.
    #[inline(always)]
    fn visit_frames(&self, mut visit: impl FnMut(usize, usize) -> bool) {
        const TYPE: usize = 8;
        // SAFETY: the layout is this version's, and a running frame keeps its code alive.
        unsafe {
            let follow = |at: usize, offset: usize| if at == 0 { 0 } else { read(at + offset) };
            let (first, second) = self.layout.to_frame;
            let first = follow((self.thread_state)(), first);
            let (mut frame, mut left) = (second.map_or(first, |second| follow(first, second)), DEPTH);
            while frame != 0 && left > 0 {
                // A frame that C code entered by has no code object.
                let code = self.code(frame);
                if code != 0 && read::<usize>(code + TYPE) == self.code_type && !visit(frame, code) {
                    return;
                }
                (frame, left) = (read(frame + self.layout.previous), left - 1);
            }
        }
    }

    fn capture(&self, stacks: &Stacks, only_outside_import: bool) -> StackId {
        let (mut frames, mut depth) = ([MaybeUninit::<usize>::uninit(); DEPTH], 0);
        self.visit_frames(|frame, code| {
            if depth > 0 || !only_outside_import || code == IMPORT_CODE.load(Relaxed) {
                frames[depth].write(frame);
                depth += 1;
            }
            true
        });
        // SAFETY: so many have been written, and are running.
        unsafe {
            let frames = frames[..depth].assume_init_ref();
            let key = |index: usize| self.key(frames[index], self.code(frames[index]));
            stacks.intern(depth, &key, &|index| self.describe(stacks, frames[index]))
        }
    }

    /// # Safety
    /// This and the next four take a frame that is running, or its code.
    #[inline]
    unsafe fn code(&self, frame: usize) -> usize {
        // SAFETY: the caller keeps this function's contract, which covers this use. Since 3.14 the low bits are a tag.
        unsafe { read::<usize>(frame + self.layout.code) & !3 }
    }

    #[inline]
    unsafe fn instruction(&self, frame: usize) -> usize {
        let field = frame + self.layout.instruction;
        // SAFETY: the caller keeps this function's contract, which covers this use.
        unsafe { if self.layout.is_object { read::<u32>(field) as usize } else { read(field) } }
    }

    /// Code is freed and its address used again all through start-up, so its names are part of its key.
    #[inline]
    unsafe fn code_key(&self, code: usize) -> u64 {
        // SAFETY: the caller keeps this function's contract, which covers this use.
        let [name, file] = [self.name, self.file].map(|offset| unsafe { read::<u64>(code + offset) });
        code as u64 ^ name.rotate_left(21) ^ file.rotate_left(42)
    }

    #[inline]
    unsafe fn key(&self, frame: usize, code: usize) -> u64 {
        // SAFETY: the caller keeps this function's contract, which covers this use.
        unsafe { (self.instruction(frame) as u64).rotate_left(11) ^ self.code_key(code) }
    }

    unsafe fn describe(&self, stacks: &Stacks, frame: usize) -> Option<Frame> {
        // SAFETY: the caller's, and a code object's names are strings.
        let (code, key, instruction, [name, file]) = unsafe {
            let code = self.code(frame);
            let names = [self.name, self.file].map(|offset| self.characters(read(code + offset)));
            (code, self.code_key(code), self.instruction(frame), names)
        };
        let line = match self.layout.is_object {
            true => (self.frame_line)(frame),
            false => (self.code_line)(code, instruction.wrapping_sub(code + self.bytecode) as c_int),
        };
        if name.clone().eq(IMPORT[0].chars()) && file.clone().eq(IMPORT[1].chars()) {
            IMPORT_CODE.store(code, Relaxed);
        }
        let starts_with = |start: &str| file.clone().take(start.len()).eq(start.chars());
        let language = if starts_with("<") && !starts_with("<frozen") {
            Language::GeneratedPython
        } else {
            Language::Python
        };
        let bytes = || {
            name.chain(['\0']).chain(file).flat_map(|character| {
                let mut bytes = [0; 4];
                let length = character.encode_utf8(&mut bytes).len();
                bytes.into_iter().take(length)
            })
        };
        stacks.frame(language, stacks.add_text(key, bytes)?, line.max(0) as u32)
    }

    /// # Safety
    /// `string` must be a live `str`.
    unsafe fn characters(&self, string: usize) -> impl Iterator<Item = char> + Clone + use<> {
        const LENGTH: usize = 16;
        const STATE: usize = 32;
        // SAFETY: a compact string holds `length` characters of `width` bytes after its header.
        unsafe {
            let state = read::<u32>(string + STATE);
            let (width, is_compact, is_ascii) =
                ((state >> 2 & 7) as usize, state >> 5 & 1 == 1, state >> 6 & 1 == 1);
            let start = string + if is_ascii { self.layout.ascii } else { self.layout.wide };
            (0..if is_compact { read::<usize>(string + LENGTH) } else { 0 }).map(move |index| {
                let code = match width {
                    1 => read::<u8>(start + index).into(),
                    2 => read::<u16>(start + 2 * index).into(),
                    _ => read::<u32>(start + 4 * index),
                };
                char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)
            })
        }
    }
}
