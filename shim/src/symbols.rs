//! Finding the program's functions by name.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use plateau_tracer::thread::Inside;
use plateau_tracer::unwind::modules::Module;

/// An identifier as a C string, in a constant.
macro_rules! c_name {
    ($name:ident) => {
        match std::ffi::CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
            Ok(name) => name,
            Err(_) => unreachable!(),
        }
    };
}
pub(crate) use c_name;

static IS_LOADED_LATE: AtomicBool = AtomicBool::new(false);

#[cfg(target_arch = "x86_64")]
pub fn note_loaded_late() {
    IS_LOADED_LATE.store(true, Relaxed);
}

pub fn is_loaded_late() -> bool {
    IS_LOADED_LATE.load(Relaxed)
}

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The `dlsym` that the shim's own hides: the C library's, or that of another library that wraps it.
pub fn real_dlsym() -> Dlsym {
    /// The oldest, which every later glibc keeps.
    const VERSION: &CStr = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: both addresses are of functions of this name, which the C library is sure to have.
    unsafe {
        if NEXT.load(Relaxed) == 0 {
            let any: Dlsym =
                std::mem::transmute(libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), VERSION.as_ptr()));
            NEXT.store(any(libc::RTLD_NEXT, c"dlsym".as_ptr()).expose_provenance(), Relaxed);
        }
        std::mem::transmute::<usize, Dlsym>(NEXT.load(Relaxed))
    }
}

pub fn look_up(library: *mut c_void, name: &CStr) -> Option<usize> {
    // SAFETY: the handle is valid. Reading the error clears it, so that the program does not find one of ours.
    unsafe { NonNull::new(real_dlsym()(library, name.as_ptr())).or_else(|| (libc::dlerror(), None).1) }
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

/// A function that the shim hides. It is looked for until it is found, since its library may be loaded at any time.
pub struct Hidden {
    name: &'static CStr,
    address: AtomicUsize,
}

impl Hidden {
    pub const fn new(name: &'static CStr) -> Self {
        Self { name, address: AtomicUsize::new(0) }
    }

    /// # Safety
    /// `F` must be its type.
    pub unsafe fn function<F>(&self) -> Option<F> {
        let known = Some(self.address.load(Relaxed)).filter(|address| *address != 0);
        let look = || hidden_address(self.name).inspect(|address| self.address.store(*address, Relaxed));
        // SAFETY: the caller keeps this function's contract, which covers this use.
        unsafe { function(known.or_else(look)) }
    }
}

/// As [`next_address`], but also in libraries that were loaded privately.
#[cold]
fn hidden_address(name: &CStr) -> Option<usize> {
    let _inside = Inside::enter();
    let in_any_library = || {
        let mut libraries: Vec<CString> = Vec::new();
        Module::for_each(|module| libraries.push(module.name.into()));
        let own = library_of(hidden_address as *const () as usize);
        let defines = |library: &CString| {
            // SAFETY: it loads nothing, and gives back the reference that it took.
            unsafe {
                let handle =
                    NonNull::new(libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
                let address = look_up(handle.as_ptr(), name).filter(|address| library_of(*address) != own);
                // The library that has it stays open, since its address is kept.
                address.or_else(|| (libc::dlclose(handle.as_ptr()), None).1)
            }
        };
        libraries.iter().filter(|library| !library.is_empty()).find_map(defines)
    };
    next_address(name).or_else(in_any_library)
}

/// # Safety
/// `F` must be the type of the function at the address.
pub unsafe fn function<F>(address: Option<usize>) -> Option<F> {
    // SAFETY: the caller keeps this function's contract, which covers this use.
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
