//! Memory from `cuMemCreate`, of which llama.cpp makes its pool. It is known by a handle until it is mapped, and then lasts until it
//! is unmapped, whether or not the handle has been released.
//!
//! A program points only to the start of a pool of many such pieces, so the search for holders would call the others lost. They
//! are recorded at addresses that it passes over.

use plateau_tracer::table::STAND_IN_ADDRESSES;
use plateau_tracer::{hooks, mix};

use super::pytorch;
use crate::Shim;

/// The start of a `CUmemAllocationProp`.
#[repr(C)]
pub struct Properties {
    _kinds: [u32; 2],
    location: u32,
    device: u32,
}

/// `CU_MEM_LOCATION_TYPE_DEVICE`
const ON_A_DEVICE: u32 = 1;

#[derive(Clone, Copy)]
enum Name {
    Handle,
    Address,
}

fn stand_in(name: Name, value: usize) -> usize {
    STAND_IN_ADDRESSES.start
        + mix(mix(1, name as u64), value as u64) as usize % STAND_IN_ADDRESSES.len() / 16 * 16
}

/// PyTorch's expandable segments are its reserve, whose tensors are recorded one by one.
pub fn created(handle: usize, bytes: usize, properties: &Properties) {
    if properties.location == ON_A_DEVICE && !pytorch::has_reported() {
        hooks::add_on_gpu::<Shim>(stand_in(Name::Handle, handle), bytes, properties.device as u8);
    }
}

pub fn mapped(address: usize, handle: usize) {
    hooks::relocate(stand_in(Name::Handle, handle), stand_in(Name::Address, address));
}

pub fn releasing(handle: usize) {
    hooks::forget::<Shim>(stand_in(Name::Handle, handle));
}

/// One call may unmap several pieces in a row.
pub fn unmapping(start: usize, bytes: usize) {
    let mut done = 0;
    while done < bytes
        && let Some(piece @ 1..) = hooks::forget::<Shim>(stand_in(Name::Address, start + done))
    {
        done += piece;
    }
}
