//! Finding the program's functions by name.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

static IS_LOADED_LATE: AtomicBool = AtomicBool::new(false);

#[cfg(target_arch = "x86_64")]
pub fn note_loaded_late() {
    IS_LOADED_LATE.store(true, Relaxed);
}

pub fn is_loaded_late() -> bool {
    IS_LOADED_LATE.load(Relaxed)
}

pub fn look_up(library: *mut c_void, name: &CStr) -> Option<usize> {
    // SAFETY: the handle is valid. Reading the error clears it, so that the program does not find one of ours.
    unsafe { NonNull::new(libc::dlsym(library, name.as_ptr())).or_else(|| (libc::dlerror(), None).1) }
        .map(|address| address.addr().get())
}

/// The first definition in the program.
pub fn address(name: &CStr) -> Option<usize> {
    look_up(libc::RTLD_DEFAULT, name)
}

/// The definition that the shim hides. If it was loaded late that is the first in any library, since the program's
/// own may be only a stub that leads back to the shim.
pub fn next_address(name: &CStr) -> Option<usize> {
    #[cfg(target_arch = "x86_64")]
    if is_loaded_late() {
        let defines = |library: &crate::imports::Library| {
            library.while_open(|handle| look_up(handle, name)).filter(|address| library.contains(*address))
        };
        return crate::imports::Library::all().iter().skip(1).find_map(defines);
    }
    look_up(libc::RTLD_NEXT, name)
}

/// The definition in a library that has been loaded, even privately.
pub fn address_in(library: &CStr, name: &CStr) -> Option<usize> {
    // SAFETY: it loads nothing, and so runs nothing.
    let library =
        NonNull::new(unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) })?;
    look_up(library.as_ptr(), name)
}

/// # Safety
/// `F` must be the type of the function at the address.
pub unsafe fn function<F>(address: Option<usize>) -> Option<F> {
    // SAFETY: the caller's.
    address.map(|address| unsafe { std::mem::transmute_copy(&address) })
}

/// The start of the library that holds `address`.
pub fn library_of(address: usize) -> Option<usize> {
    let mut info = std::mem::MaybeUninit::uninit();
    // SAFETY: `dladdr` fills the structure in when it succeeds.
    unsafe {
        (libc::dladdr(address as *const c_void, info.as_mut_ptr()) != 0)
            .then(|| info.assume_init().dli_fbase.addr())
    }
}

/// Whether the program's calls of this function reach the shim.
pub fn is_ours(name: &CStr) -> bool {
    const RTLD_DL_SYMENT: libc::c_int = 1;
    let Some(first) = address(name) else { return false };
    // A program that is not position-independent has a stub for a function whose address it takes.
    let is_stub = || {
        let (mut info, mut symbol) = (std::mem::MaybeUninit::uninit(), std::ptr::null_mut());
        // SAFETY: with this flag the third argument gets null, or the address of a symbol.
        unsafe {
            libc::dladdr1(first as *const c_void, info.as_mut_ptr(), &mut symbol, RTLD_DL_SYMENT);
            symbol.cast::<libc::Elf64_Sym>().as_ref().is_some_and(|symbol| symbol.st_shndx == 0)
        }
    };
    library_of(first) == library_of(is_ours as *const () as usize) || is_stub()
}
