//! What the shim knows of CPython.

pub mod frames;
pub mod objects;
pub mod safe_point;

use std::ffi::{CStr, c_char};

use plateau_tracer::unwind;

use crate::symbols::{address, function};

/// The version of the CPython that this program is, if it is one.
fn version() -> Option<&'static str> {
    // SAFETY: this is the documented signature, and it may be called before the interpreter starts.
    unsafe { CStr::from_ptr(function::<extern "C" fn() -> *const c_char>(address(c"Py_GetVersion"))?()) }
        .to_str()
        .ok()
}

pub fn is_present() -> bool {
    version().is_some()
}

/// The major version is number 0.
pub fn part_of_version(index: usize) -> Option<u32> {
    version()?.split(|character: char| !character.is_ascii_digit()).nth(index)?.parse().ok()
}

fn is_free_threaded() -> bool {
    version().is_some_and(|version| version.contains("free-threading"))
}

/// Any CPython's objects are traced, since its interface for allocators is public. Its frames are not.
pub fn start() {
    let Some(minor) = part_of_version(1) else { return };
    objects::start(!is_free_threaded());
    safe_point::start();
    Some(minor)
        .filter(|_| !is_free_threaded())
        .and_then(frames::start)
        .into_iter()
        .for_each(unwind::hide_interpreter);
}
