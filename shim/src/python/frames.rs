//! Reads the calling thread's CPython frames, from inside `malloc`.
//!
//! The public way, `PyEval_GetFrame`, allocates and needs the interpreter's lock, which ctypes drops
//! around every call. So this follows the thread's own frames directly; they cannot change meanwhile.

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use plateau_tracer::mix;
use plateau_tracer::table::{Frame, Language, StackId, Stacks};

use crate::symbols::{address, function};

/// More than Python's own limit on recursion.
const DEPTH: usize = 1024;
/// How the text of the frame that every import goes through begins.
const IMPORT: &str = "_find_and_load\0<frozen importlib";

/// Byte offsets in the interpreter's private structures, from its headers for 64-bit builds.
#[derive(Clone, Copy)]
struct Layout {
    /// From the thread state to its current frame, one pointer after another.
    to_frame: &'static [usize],
    previous: usize,
    code: usize,
    /// `None` where frames are objects, which know their line.
    instruction: Option<usize>,
    /// Where the characters of an ASCII string begin. Other strings have more header.
    ascii: usize,
    wide: usize,
}

fn layout(minor: u32) -> Option<Layout> {
    let old = Layout { to_frame: &[24], previous: 24, code: 32, instruction: None, ascii: 48, wide: 72 };
    let new = Layout { to_frame: &[72], previous: 8, code: 0, instruction: Some(56), ascii: 40, wide: 56 };
    match minor {
        8..=10 => Some(old),
        11 => Some(Layout { to_frame: &[56, 8], previous: 48, instruction: Some(56), ..old }),
        12 => Some(Layout { to_frame: &[56, 0], ..new }),
        13 | 14 => Some(new),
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
    // SAFETY: the caller's.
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

#[inline]
pub fn capture(stacks: &Stacks) -> StackId {
    match PYTHON.get().filter(|python| (python.is_initialized)() != 0) {
        Some(python) => python.capture(stacks),
        None => StackId::default(),
    }
}

/// The interpreter's own start counts too.
pub fn is_importing(stacks: &Stacks) -> bool {
    let mut frames = std::iter::successors(stacks.split(capture(stacks)), |(_, rest)| stacks.split(*rest));
    PYTHON.get().is_some_and(|python| (python.is_initialized)() == 0)
        || frames.any(|(frame, _)| stacks.text(frame.text()).take(IMPORT.len()).eq(IMPORT.bytes()))
}

impl Python {
    /// Its array is on the stack only of threads in a Python process.
    #[inline(never)]
    fn capture(&self, stacks: &Stacks) -> StackId {
        const TYPE: usize = 8;
        let (mut frames, mut depth) = ([MaybeUninit::<usize>::uninit(); DEPTH], 0);
        // SAFETY: the layout is this version's, and a running frame keeps its code and its strings alive.
        unsafe {
            let follow = |at: usize, offset: &usize| if at == 0 { 0 } else { read(at + offset) };
            let mut frame = self.layout.to_frame.iter().fold((self.thread_state)(), follow);
            while frame != 0 && depth < DEPTH {
                // A frame that C code entered by has no code object.
                if self.code(frame) != 0 && read::<usize>(self.code(frame) + TYPE) == self.code_type {
                    frames[depth].write(frame);
                    depth += 1;
                }
                frame = read(frame + self.layout.previous);
            }
            let frames = frames[..depth].assume_init_ref();
            stacks.intern(
                depth,
                |index| self.key(frames[index]),
                |index| self.describe(stacks, frames[index]),
            )
        }
    }

    /// # Safety
    /// This and the next three take a frame that is running.
    #[inline]
    unsafe fn code(&self, frame: usize) -> usize {
        // SAFETY: the caller's. Since 3.14 the low bits are a tag.
        unsafe { read::<usize>(frame + self.layout.code) & !3 }
    }

    /// The address of the instruction, or the line where frames know it.
    #[inline]
    unsafe fn place(&self, frame: usize) -> usize {
        // SAFETY: the caller's.
        self.layout
            .instruction
            .map_or_else(|| (self.frame_line)(frame) as usize, |offset| unsafe { read(frame + offset) })
    }

    /// Code is freed and its address used again all through start-up, so its names are part of the key.
    #[inline]
    unsafe fn key(&self, frame: usize) -> u64 {
        // SAFETY: the caller's.
        unsafe {
            let code = self.code(frame);
            let parts = [read(code + self.name), read(code + self.file), self.place(frame)];
            parts.into_iter().fold(code as u64, |key, part: usize| mix(key, part as u64))
        }
    }

    unsafe fn describe(&self, stacks: &Stacks, frame: usize) -> Option<Frame> {
        // SAFETY: the caller's.
        let (code, place) = unsafe { (self.code(frame), self.place(frame)) };
        // SAFETY: a code object's names are strings.
        let [name, file] =
            [self.name, self.file].map(|offset| unsafe { self.characters(read(code + offset)) });
        let line = match self.layout.instruction {
            Some(_) => (self.code_line)(code, place.wrapping_sub(code + self.bytecode) as c_int),
            None => place as c_int,
        };
        let starts_with = |start: &str| file.clone().take(start.len()).eq(start.chars());
        let language = if starts_with("<") && !starts_with("<frozen") {
            Language::GeneratedPython
        } else {
            Language::Python
        };
        let bytes = name.chain(['\0']).chain(file.clone()).flat_map(|character| {
            let mut bytes = [0; 4];
            let length = character.encode_utf8(&mut bytes).len();
            bytes.into_iter().take(length)
        });
        stacks.frame(language, bytes, line.max(0) as u32)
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
