//! Reads the calling thread's CPython frames, from inside `malloc`.
//!
//! The public way, `PyEval_GetFrame`, allocates and needs the interpreter's lock, which ctypes drops
//! around every call. So this follows the thread's own frames directly; they cannot change meanwhile.

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

use crate::protocol::Lines;
use crate::trace::table::mix;
use crate::trace::unwind::Stack;
use crate::{function, symbol};

const FRAMES: usize = 4;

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

fn layout(version: &str) -> Option<Layout> {
    let old = Layout { to_frame: &[24], previous: 24, code: 32, instruction: None, ascii: 48, wide: 72 };
    let new = Layout { to_frame: &[72], previous: 8, code: 0, instruction: Some(56), ascii: 40, wide: 56 };
    match version.strip_prefix("3.")?.split('.').next()? {
        "8" | "9" | "10" => Some(old),
        "11" => Some(Layout { to_frame: &[56, 8], previous: 48, instruction: Some(56), ..old }),
        "12" => Some(Layout { to_frame: &[56, 0], ..new }),
        "13" | "14" => Some(new),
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

/// The version of the CPython that this program is, if it is one.
pub fn version() -> Option<&'static str> {
    // SAFETY: this is the documented signature, and it may be called before the interpreter starts.
    unsafe { CStr::from_ptr(function::<extern "C" fn() -> *const c_char>(c"Py_GetVersion")?()) }.to_str().ok()
}

/// If this program is a CPython that can be read, the function at which native frames stop saying anything.
pub fn start() -> Option<usize> {
    const BASIC_SIZE: usize = 32;
    const MEMBERS: usize = 240;
    const MEMBER_SIZE: usize = 40;
    const MEMBER_OFFSET: usize = 16;
    let find = |name: &CStr| symbol(name, false);
    // SAFETY: these are the documented signatures, and `PyTypeObject` and `PyMemberDef` are public layouts.
    let python = unsafe {
        let (layout, code_type) = (layout(version()?)?, find(c"PyCode_Type")?);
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
            is_initialized: function(c"Py_IsInitialized")?,
            thread_state: function(c"PyGILState_GetThisThreadState")?,
            frame_line: function(c"PyFrame_GetLineNumber")?,
            code_line: function(c"PyCode_Addr2Line")?,
            code_type,
            file: offset(c"co_filename")?,
            name: offset(c"co_name")?,
            bytecode: read(code_type + BASIC_SIZE),
        }
    };
    PYTHON.get_or_init(|| python);
    find(c"_PyEval_EvalFrameDefault")
}

#[inline]
pub fn add_frames(lines: &Lines, stack: &mut Stack) {
    const TYPE: usize = 8;
    let Some(python) = PYTHON.get().filter(|python| (python.is_initialized)() != 0) else { return };
    let Layout { to_frame, previous, instruction, .. } = python.layout;
    // SAFETY: the layout is this version's, and a running frame keeps its code and its strings alive.
    unsafe {
        let follow = |at: usize, offset: &usize| if at == 0 { 0 } else { read(at + offset) };
        let mut frame = to_frame.iter().fold((python.thread_state)(), follow);
        let mut added = 0;
        while frame != 0 && added < FRAMES {
            // Since 3.14 the low bits are a tag. A frame that C code entered by has no code object.
            let code = read::<usize>(frame + python.layout.code) & !3;
            if code != 0 && read::<usize>(code + TYPE) == python.code_type {
                let (name, file) = (read::<usize>(code + python.name), read::<usize>(code + python.file));
                let place = instruction
                    .map_or_else(|| (python.frame_line)(frame) as usize, |offset| read(frame + offset));
                let key = [code, name, file, place].into_iter().fold(1, |key, part| mix(key, part as u64));
                let describe = || {
                    let offset = place.wrapping_sub(code + python.bytecode) as c_int;
                    let line =
                        if instruction.is_some() { (python.code_line)(code, offset) } else { place as c_int };
                    (line.max(0) as u32, python.characters(name).chain(['\0']).chain(python.characters(file)))
                };
                lines.intern(key, describe).map(|line| stack.push(line));
                added += 1;
            }
            frame = read(frame + previous);
        }
    }
}

impl Python {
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
