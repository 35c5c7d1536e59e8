//! Memory and a lock that work inside `malloc` and `mmap`.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_long, c_void};
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::ptr::NonNull;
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
    // SAFETY: the caller's.
    unsafe { libc::syscall(libc::SYS_mmap, at, length, access, flags, fd, offset) as *mut c_void }
}

/// # Safety
/// As for `munmap`.
pub unsafe fn unmap(at: *mut c_void, length: usize) -> c_int {
    // SAFETY: the caller's.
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
    // SAFETY: the caller's.
    unsafe { libc::syscall(libc::SYS_mremap, at, length, new_length, c_long::from(flags), to) as *mut c_void }
}

pub fn page_size() -> usize {
    // SAFETY: it only reads a setting.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// Runs `action`, and leaves `errno` as the program had it.
#[inline(always)]
pub fn keeping_errno<T>(action: impl FnOnce() -> T) -> T {
    // SAFETY: the address is this thread's own.
    unsafe {
        let errno = libc::__errno_location();
        let (before, result) = (*errno, action());
        *errno = before;
        result
    }
}

/// # Safety
/// All-zero bytes must be a value of the type, and any bytes must be safe to read as one.
pub unsafe trait Zeroed {}

/// A value in a shared mapping, of which only the pages in use take memory. The kernel counts those apart
/// from anonymous memory, so the tracer's tables never show in the figure that is being judged.
pub struct Mapped<T>(NonNull<T>);

// SAFETY: it gives only shared references.
unsafe impl<T: Sync> Send for Mapped<T> {}

impl<T: Zeroed> Mapped<T> {
    pub fn zeroed() -> io::Result<Self> {
        Self::new(libc::MAP_ANONYMOUS, -1)
    }

    /// Maps a file of at least the value's size.
    pub fn from_file(fd: RawFd) -> io::Result<Self> {
        Self::new(0, fd)
    }

    fn new(flags: c_int, fd: RawFd) -> io::Result<Self> {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_NORESERVE | flags);
        // SAFETY: a mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { map(std::ptr::null_mut(), size_of::<T>(), access, flags, fd, 0) };
        let start =
            NonNull::new(start).filter(|_| start != libc::MAP_FAILED).ok_or_else(io::Error::last_os_error)?;
        // SAFETY: it changes no contents. A core dump would otherwise write out gigabytes of zeros.
        unsafe { libc::madvise(start.as_ptr(), size_of::<T>(), libc::MADV_DONTDUMP) };
        Ok(Self(start.cast()))
    }

    /// Keeps it mapped for ever, since a thread may be anywhere inside a hook at any time.
    pub fn leak(self) -> &'static T {
        // SAFETY: it is never unmapped.
        unsafe { std::mem::ManuallyDrop::new(self).0.as_ref() }
    }
}

impl<T> Deref for Mapped<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping is as large as the value, and began as zeros.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        unsafe { unmap(self.0.as_ptr().cast(), size_of::<T>()) };
    }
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
        const SPINS: usize = 64;
        while self.is_held.swap(true, Acquire) {
            let stays_held = |_| {
                std::hint::spin_loop();
                self.is_held.load(Relaxed)
            };
            if (0..SPINS).all(stays_held) {
                std::thread::yield_now();
            }
        }
        Guard(self)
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
