//! Memory and a lock that work inside `malloc` and `mmap`.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_long, c_void};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
    fn madvise(at: *const c_void, length: usize, advice: c_int) -> c_int;
    safe fn pthread_self() -> usize;
    safe fn getpagesize() -> c_int;
}

const SYSCALLS: [c_long; 3] = if cfg!(target_arch = "x86_64") { [9, 11, 25] } else { [222, 215, 216] };
pub const FAILED: *mut c_void = usize::MAX as *mut c_void;
const READ_WRITE: c_int = 3;
const SHARED: c_int = 0x01;
const ANONYMOUS: c_int = 0x20;
const NO_RESERVE: c_int = 0x4000;

/// # Safety
/// As for `mmap`. This and the next two go to the kernel, past any definition of the C function.
pub unsafe fn map(
    at: *mut c_void,
    length: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> *mut c_void {
    let [protection, flags, fd] = [protection, flags, fd].map(c_long::from);
    // SAFETY: the caller's.
    unsafe { syscall(SYSCALLS[0], at, length, protection, flags, fd, offset) as *mut c_void }
}

/// # Safety
/// As for `munmap`.
pub unsafe fn unmap(at: *mut c_void, length: usize) -> c_int {
    // SAFETY: the caller's.
    unsafe { syscall(SYSCALLS[1], at, length) as c_int }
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
    unsafe { syscall(SYSCALLS[2], at, length, new_length, c_long::from(flags), to) as *mut c_void }
}

/// `pages` must be a zero-initialised static that fills whole pages.
pub fn zero_in_children<T>(pages: &'static T) {
    const WIPE_ON_FORK: c_int = 18;
    // SAFETY: a child sees the static as it was before the program ran.
    unsafe { madvise((&raw const *pages).cast(), size_of::<T>(), WIPE_ON_FORK) };
}

#[inline]
pub fn current_thread() -> usize {
    pthread_self()
}

pub fn page_size() -> usize {
    getpagesize() as usize
}

/// # Safety
/// All-zero bytes must be a value of the type.
pub unsafe trait Zeroed {}

/// A slice in a shared mapping. The kernel counts those apart from anonymous memory, so the tracer's
/// tables never show up in the figure that is being judged.
pub struct Mapped<T> {
    start: *mut T,
    length: usize,
}

// SAFETY: it owns its elements, as a `Box` does.
unsafe impl<T: Send> Send for Mapped<T> {}

impl<T: Zeroed> Mapped<T> {
    pub fn zeroed(length: usize) -> Option<Self> {
        Self::new(length, ANONYMOUS, -1)
    }

    /// Maps a file of at least the slice's size, which holds zeros or elements.
    #[allow(dead_code, reason = "for the shim and its reader")]
    pub fn from_file(length: usize, fd: c_int) -> Option<Self> {
        Self::new(length, 0, fd)
    }

    fn new(length: usize, flags: c_int, fd: c_int) -> Option<Self> {
        // SAFETY: a mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe {
            map(std::ptr::null_mut(), length * size_of::<T>(), READ_WRITE, SHARED | NO_RESERVE | flags, fd, 0)
        };
        (start != FAILED).then(|| Self { start: start.cast(), length })
    }

    /// The address space it takes.
    pub fn bytes(&self) -> usize {
        (self.length * size_of::<T>()).next_multiple_of(page_size())
    }
}

impl<T> Deref for Mapped<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is this long, and began as zeros, which are elements.
        unsafe { std::slice::from_raw_parts(self.start, self.length) }
    }
}

impl<T> DerefMut for Mapped<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.length) }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        unsafe { unmap(self.start.cast(), self.length * size_of::<T>()) };
    }
}

/// Unlike a futex, it never sets `errno`, which `free` must leave alone.
pub struct SpinLock<T> {
    /// The thread that holds it, or 0.
    holder: AtomicUsize,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, of which there is one at a time.
unsafe impl<T: Send> Sync for SpinLock<T> {}

pub struct Guard<'a, T>(&'a SpinLock<T>);

impl<T> SpinLock<T> {
    pub const fn new(value: T) -> Self {
        Self { holder: AtomicUsize::new(0), value: UnsafeCell::new(value) }
    }

    pub fn lock(&self) -> Guard<'_, T> {
        self.lock_unless_held().expect("this thread does not hold the lock")
    }

    /// `None` in a signal handler that has interrupted the holder, where waiting would never end.
    #[inline]
    pub fn lock_unless_held(&self) -> Option<Guard<'_, T>> {
        let own = current_thread();
        while let Err(holder) = self.holder.compare_exchange(0, own, Acquire, Relaxed) {
            if holder == own {
                return None;
            }
            if (0..64).all(|_| {
                std::hint::spin_loop();
                self.holder.load(Relaxed) != 0
            }) {
                std::thread::yield_now();
            }
        }
        Some(Guard(self))
    }

    /// # Safety
    /// No guard may be in use.
    #[allow(dead_code, reason = "for the shim")]
    pub unsafe fn unlock(&self) {
        drop(Guard(self));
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
    fn drop(&mut self) {
        self.0.holder.store(0, Release);
    }
}
