//! What the shim knows of CPython.

pub mod collector;
pub mod frames;

use std::ffi::{CStr, c_char, c_int};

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

pub fn minor_version() -> Option<u32> {
    version()?.strip_prefix("3.")?.split('.').next()?.parse().ok()
}

pub fn is_free_threaded() -> bool {
    version().is_some_and(|version| version.contains("free-threading"))
}

pub fn start() {
    if is_free_threaded() {
        // Such a build has only its own allocator, and refuses to start if it is asked for another.
        // SAFETY: the program has no other thread yet.
        unsafe { std::env::remove_var("PYTHONMALLOC") };
    } else if let Some(minor) = minor_version() {
        use_malloc();
        frames::start(minor).into_iter().for_each(unwind::hide_interpreter);
        collector::start();
    }
}

/// Does what `PYTHONMALLOC=malloc` does, which `-E` and `-I` ignore. Otherwise small objects come from
/// arenas, and only the arenas would be seen.
fn use_malloc() -> Option<()> {
    const RAW: c_int = 0;
    const MEMORY_AND_OBJECTS: [c_int; 2] = [1, 2];
    /// `PyMemAllocatorEx`: a context and four functions.
    type Access = extern "C" fn(c_int, &mut [usize; 5]);
    // SAFETY: these are the documented signatures, and they may be called before the interpreter starts.
    let (get, set): (Access, Access) =
        unsafe { (function(address(c"PyMem_GetAllocator"))?, function(address(c"PyMem_SetAllocator"))?) };
    let mut raw = [0; _];
    get(RAW, &mut raw);
    MEMORY_AND_OBJECTS.into_iter().for_each(|domain| set(domain, &mut raw));
    Some(())
}
