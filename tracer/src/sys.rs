//! System calls and a lock that work inside `malloc` and `mmap`.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_long, c_void};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// # Safety
/// As for `mmap`. This and the next two go to the kernel, past any definition of the C function.
pub unsafe fn map(
    at: *mut c_void,
    length: usize,
    access: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> *mut c_void {
    let [access, flags, fd] = [access, flags, fd].map(c_long::from);
    // SAFETY: the caller keeps this function's contract, which covers this use.
    unsafe { libc::syscall(libc::SYS_mmap, at, length, access, flags, fd, offset) as *mut c_void }
}

/// # Safety
/// As for `munmap`.
pub unsafe fn unmap(at: *mut c_void, length: usize) -> c_int {
    // SAFETY: the caller keeps this function's contract, which covers this use.
    unsafe { libc::syscall(libc::SYS_munmap, at, length) as c_int }
}

/// # Safety
/// As for `mremap`.
pub unsafe fn remap(
    at: *mut c_void,
    length: usize,
    new_length: usize,
    flags: c_int,
    to: *mut c_void,
) -> *mut c_void {
    // SAFETY: the caller keeps this function's contract, which covers this use.
    unsafe { libc::syscall(libc::SYS_mremap, at, length, new_length, c_long::from(flags), to) as *mut c_void }
}

pub fn page_size() -> usize {
    // SAFETY: it only reads a setting.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// Whether a word can be read. The kernel reads a new signal mask before it finds that the request is invalid.
pub fn is_readable(address: usize) -> bool {
    const INVALID_REQUEST: c_long = -1;
    // SAFETY: the kernel checks the address, and nothing is written.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, INVALID_REQUEST, address, 0usize, size_of::<u64>()) };
    std::io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL)
}

/// Puts `errno` back as the program had it, when it is dropped.
pub struct Errno(*mut c_int, c_int);

impl Errno {
    #[inline(always)]
    pub fn save() -> Self {
        // SAFETY: the address is this thread's own.
        unsafe {
            let errno = libc::__errno_location();
            Self(errno, *errno)
        }
    }
}

impl Drop for Errno {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: as above, and it cannot be sent to another thread.
        unsafe { *self.0 = self.1 };
    }
}

#[inline(always)]
pub fn keeping_errno<T>(action: impl FnOnce() -> T) -> T {
    let _errno = Errno::save();
    action()
}

/// Zeroed, it is free. It is held for a few instructions, so it spins and then yields.
#[repr(C)]
pub struct SpinLock<T> {
    is_held: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, of which there is one at a time.
unsafe impl<T: Send> Sync for SpinLock<T> {}

pub struct Guard<'a, T>(&'a SpinLock<T>);

impl<T> SpinLock<T> {
    pub const fn new(value: T) -> Self {
        Self { is_held: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        while self.is_held.swap(true, Acquire) {
            self.wait();
        }
        Guard(self)
    }

    /// # Safety
    /// The calling thread must have locked it, and forgotten the guard.
    pub unsafe fn resume(&self) -> Guard<'_, T> {
        Guard(self)
    }

    #[cold]
    fn wait(&self) {
        const SPINS: usize = 64;
        let stays_held = |_| {
            std::hint::spin_loop();
            self.is_held.load(Relaxed)
        };
        if (0..SPINS).all(stays_held) {
            std::thread::yield_now();
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.is_held.store(false, Release);
    }
}
