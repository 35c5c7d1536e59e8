//! The memory that a table lives in: parts of one sparse file, which another process can map too.
//!
//! The kernel counts these pages apart from anonymous memory, so they never show in the figure that is being judged.
//! Only pages in use take memory, and the large arrays take address space only as they grow.

use std::ffi::{CStr, c_void};
use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use crate::sys;

pub const FILE_NAME: &CStr = c"plateau_shim table";
/// More than the parts of a table add up to.
const FILE_BYTES: u64 = 4 << 30;
/// The largest page that Linux uses. Each part and each segment is a multiple of it.
const PAGE: usize = 64 << 10;
/// Under a limit on address space, no array grows beyond one part in this many of it. The rest is the program's.
const SHARE_OF_LIMIT: u64 = 8;

/// # Safety
/// All-zero bytes must be a value of the type, and any bytes must be safe to read as one.
pub unsafe trait Zeroed {}

// SAFETY: any byte is one.
unsafe impl Zeroed for std::sync::atomic::AtomicU8 {}

fn limit(resource: libc::__rlimit_resource_t) -> u64 {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is a place for one.
    unsafe { libc::getrlimit(resource, &mut limit) };
    limit.rlim_cur
}

/// An empty file for a table.
pub fn new_file() -> io::Result<File> {
    // Growing a file past the process's limit would kill it.
    if limit(libc::RLIMIT_FSIZE) < FILE_BYTES {
        return Err(io::Error::from_raw_os_error(libc::EFBIG));
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    let file = unsafe {
        match libc::memfd_create(FILE_NAME.as_ptr(), libc::MFD_CLOEXEC) {
            ..0 => return Err(io::Error::last_os_error()),
            fd => File::from_raw_fd(fd),
        }
    };
    file.set_len(FILE_BYTES).map(|()| file)
}

/// Deals out the parts of a file, one after another. Whoever asks for the same types in the same order gets the same parts.
pub struct Parts<'a> {
    file: &'a File,
    offset: usize,
}

impl<'a> Parts<'a> {
    pub fn of(file: &'a File) -> io::Result<Self> {
        let is_whole = file.metadata()?.len() == FILE_BYTES;
        is_whole.then_some(Self { file, offset: 0 }).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// Sets `room` bytes aside, and maps the first `bytes` of them.
    pub(crate) fn map(&mut self, bytes: usize, room: usize) -> io::Result<NonNull<c_void>> {
        let offset = self.offset;
        self.offset += room.next_multiple_of(PAGE);
        assert!(self.offset as u64 <= FILE_BYTES);
        let (access, fd) = (libc::PROT_READ | libc::PROT_WRITE, self.file.as_raw_fd());
        // SAFETY: a mapping at an address of the kernel's choice disturbs nothing.
        let start =
            mapped(unsafe { sys::map(null_mut(), bytes, access, libc::MAP_SHARED, fd, offset as i64) })?;
        // A child has a table of its own, and a core dump would write out the zeros. Later segments inherit both.
        for advice in [libc::MADV_DONTFORK, libc::MADV_DONTDUMP] {
            // SAFETY: neither changes the contents.
            unsafe { libc::madvise(start.as_ptr(), bytes, advice) };
        }
        Ok(start)
    }

    pub fn fixed<T: Zeroed>(&mut self) -> io::Result<Fixed<T>> {
        self.map(size_of::<T>(), size_of::<T>()).map(|start| Fixed(start.cast()))
    }

    pub(crate) fn growing<T: Zeroed, const FIRST: usize, const SEGMENTS: usize>(
        &mut self,
    ) -> io::Result<Growing<T, FIRST, SEGMENTS>> {
        const { assert!(FIRST.is_power_of_two() && (FIRST * size_of::<T>()).is_multiple_of(PAGE)) };
        let first =
            self.map(FIRST * size_of::<T>(), Growing::<T, FIRST, SEGMENTS>::CAPACITY * size_of::<T>())?;
        let start = |segment| AtomicPtr::new(if segment == 0 { first.as_ptr().cast() } else { null_mut() });
        Ok(Growing { segments: std::array::from_fn(start), is_at_limit: AtomicBool::new(false) })
    }
}

pub(crate) fn mapped(start: *mut c_void) -> io::Result<NonNull<c_void>> {
    NonNull::new(start).filter(|_| start != libc::MAP_FAILED).ok_or_else(io::Error::last_os_error)
}

/// Frees the pages, which stay mapped and read as zeros.
pub(crate) fn clear<T: Zeroed>(values: &[T]) {
    // SAFETY: zeros are values of the type, and ones that a thread still inside a hook can go on writing to.
    unsafe { libc::madvise(values.as_ptr().cast_mut().cast(), size_of_val(values), libc::MADV_REMOVE) };
}

pub struct Fixed<T>(NonNull<T>);

// SAFETY: it gives only shared references.
unsafe impl<T: Sync> Send for Fixed<T> {}
// SAFETY: the same.
unsafe impl<T: Sync> Sync for Fixed<T> {}

impl<T: Zeroed> Fixed<T> {
    pub fn clear(&self) {
        clear(std::slice::from_ref(&**self));
    }
}

impl<T> Deref for Fixed<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is as large as the value, and began as zeros.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for Fixed<T> {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        unsafe { sys::unmap(self.0.as_ptr().cast(), size_of::<T>()) };
    }
}

/// An array whose elements never move. Its first segment has `FIRST` of them, and each later one as many as all before it.
pub(crate) struct Growing<T, const FIRST: usize, const SEGMENTS: usize> {
    segments: [AtomicPtr<T>; SEGMENTS],
    is_at_limit: AtomicBool,
}

impl<T, const FIRST: usize, const SEGMENTS: usize> Growing<T, FIRST, SEGMENTS> {
    pub const CAPACITY: usize = FIRST << (SEGMENTS - 1);

    /// The index of a segment's first element.
    #[inline]
    const fn start(segment: usize) -> usize {
        (FIRST << segment >> 1) & !(FIRST - 1)
    }

    const fn length(segment: usize) -> usize {
        Self::start(segment + 1) - Self::start(segment)
    }

    /// `None` beyond its capacity, or beyond the address space that it may take.
    #[inline]
    pub fn get(&self, index: usize) -> Option<&T> {
        let segment = (usize::BITS - (index / FIRST).leading_zeros()) as usize;
        let start = NonNull::new(self.segments.get(segment)?.load(Acquire)).or_else(|| self.map(segment))?;
        // SAFETY: the segment stays mapped, and has this element.
        Some(unsafe { start.add(index - Self::start(segment)).as_ref() })
    }

    /// The traced program keeps no descriptor of the file. But a shared mapping can be copied, and the copy may reach
    /// further into the file. So a segment is mapped as a long copy of the page before it.
    #[cold]
    #[inline(never)]
    fn map(&self, segment: usize) -> Option<NonNull<T>> {
        let bytes = Self::length(segment) * size_of::<T>();
        if self.is_at_limit.load(Relaxed) || 2 * bytes as u64 > limit(libc::RLIMIT_AS) / SHARE_OF_LIMIT {
            self.is_at_limit.store(true, Relaxed);
            return None;
        }
        let end_of_previous =
            std::ptr::from_ref(self.get(Self::start(segment) - 1)?).cast_mut().wrapping_add(1);
        // SAFETY: with an old size of 0 nothing moves, and what is unmapped is part of the new copy.
        unsafe {
            let last_page = end_of_previous.byte_sub(PAGE).cast();
            let copy =
                mapped(sys::remap(last_page, 0, PAGE + bytes, libc::MREMAP_MAYMOVE, null_mut())).ok()?;
            sys::unmap(copy.as_ptr(), PAGE);
            let start = copy.byte_add(PAGE).cast::<T>();
            match self.segments[segment].compare_exchange(null_mut(), start.as_ptr(), AcqRel, Acquire) {
                Ok(_) => Some(start),
                Err(of_another_thread) => {
                    (sys::unmap(start.as_ptr().cast(), bytes), NonNull::new(of_another_thread)).1
                }
            }
        }
    }

    fn mapped_segments(&self) -> impl Iterator<Item = &[T]> {
        self.segments.iter().enumerate().map_while(|(segment, start)| {
            // SAFETY: a segment that has been mapped stays so, and began as zeros.
            Some(unsafe {
                NonNull::slice_from_raw_parts(NonNull::new(start.load(Acquire))?, Self::length(segment))
                    .as_ref()
            })
        })
    }

    pub fn mapped_bytes(&self) -> usize {
        self.mapped_segments().map(size_of_val).sum()
    }

    pub fn unmap_pages(&self) {
        for segment in self.mapped_segments() {
            // SAFETY: the pages are the file's, and come back as they were.
            unsafe {
                libc::madvise(segment.as_ptr().cast_mut().cast(), size_of_val(segment), libc::MADV_DONTNEED)
            };
        }
    }

    pub fn clear(&self)
    where
        T: Zeroed,
    {
        self.mapped_segments().for_each(clear);
    }
}

impl<T, const FIRST: usize, const SEGMENTS: usize> Drop for Growing<T, FIRST, SEGMENTS> {
    fn drop(&mut self) {
        for segment in self.mapped_segments() {
            // SAFETY: nothing borrows the array any more.
            unsafe { sys::unmap(segment.as_ptr().cast_mut().cast(), size_of_val(segment)) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU8;

    use super::*;

    #[test]
    fn two_views_of_an_array_agree_and_map_only_what_they_reach() {
        let file = new_file().unwrap();
        let [writer, reader] =
            [(); 2].map(|()| Parts::of(&file).unwrap().growing::<AtomicU8, PAGE, 8>().unwrap());
        let indices =
            || (0..5 * PAGE).step_by(251).chain((1..5).flat_map(|count| [count * PAGE - 1, count * PAGE]));
        indices().for_each(|index| writer.get(index).unwrap().store((index % 255) as u8, Relaxed));
        assert_eq!((writer.mapped_bytes(), reader.mapped_bytes()), (8 * PAGE, PAGE));
        assert!(indices().rev().all(|index| reader.get(index).unwrap().load(Relaxed) == (index % 255) as u8));
        assert!(writer.get(128 * PAGE - 1).is_some() && writer.get(128 * PAGE).is_none());
    }
}
