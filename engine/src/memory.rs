//! The engine's large buffers: anonymous mappings, made at start-up and listed by name.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::MmapMut;
use plateau_models::Bytes;

use crate::error::{Error, Result};
use crate::footprint::{Purpose, Region};

/// The smallest page of any supported system.
const PAGE: usize = 4096;

/// Makes buffers and keeps their inventory. A dry run makes the same inventory with empty buffers,
/// so that a prediction of the engine's size comes from the code that allocates it.
pub(crate) struct Memory {
    pub dry_run: bool,
    pub regions: Vec<Region>,
}

impl Memory {
    pub fn new(dry_run: bool) -> Self {
        Self { dry_run, regions: Vec::new() }
    }

    /// A zeroed buffer that the caller is to [`touch`].
    pub fn untouched<T: Pod>(&mut self, name: &str, purpose: Purpose, length: usize) -> Result<Buffer<T>> {
        let buffer = self.reserve::<T>(name, length)?;
        if length > 0 {
            self.record(name, purpose, buffer.as_ptr().addr(), length * size_of::<T>());
        }
        Ok(buffer)
    }

    /// A zeroed buffer whose every page is resident.
    pub fn scratch<T: Pod>(&mut self, name: &str, length: usize) -> Result<Buffer<T>> {
        let mut buffer = self.untouched(name, Purpose::Scratch, length)?;
        touch(bytemuck::cast_slice_mut(&mut buffer));
        Ok(buffer)
    }

    /// A zeroed buffer that the caller fills and records.
    pub fn reserve<T: Pod>(&self, name: &str, length: usize) -> Result<Buffer<T>> {
        let size = length * size_of::<T>();
        if self.dry_run || size == 0 {
            return Ok(Buffer { map: None, element: PhantomData });
        }
        let map = MmapMut::map_anon(size).map_err(|cause| Error::Allocation {
            buffer: name.into(),
            size: Bytes(size as u64),
            cause,
        })?;
        // Huge pages are a hint, which kernels built without them refuse.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Buffer { map: Some(map), element: PhantomData })
    }

    pub fn record(&mut self, name: &str, purpose: Purpose, address: usize, size: usize) {
        self.regions.push(Region::new(name, purpose, address, size));
    }
}

/// Makes zeroed memory resident, near the calling thread.
pub(crate) fn touch(bytes: &mut [u8]) {
    let last = bytes.len().checked_sub(1);
    // The compiler may know that the page is zero already.
    (0..bytes.len()).step_by(PAGE).chain(last).for_each(|index| bytes[index] = std::hint::black_box(0));
}

/// A page-aligned slice that cannot grow.
pub(crate) struct Buffer<T> {
    map: Option<MmapMut>,
    element: PhantomData<T>,
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        self.map.as_ref().map_or(&[], |map| bytemuck::cast_slice(map))
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        self.map.as_mut().map_or(&mut [], |map| bytemuck::cast_slice_mut(map))
    }
}
