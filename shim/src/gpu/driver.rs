//! The functions of CUDA's driver that allocate and free, under the runtime's `cudaMalloc` and every other client.
//!
//! A program gets them by linking to the driver, from `dlsym` or from `cuGetProcAddress`. One name can lead to several
//! functions, so each that is handed out gets a wrapper of its own.

use std::ffi::{CStr, c_char, c_int};
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use plateau_tracer::hooks::{self, Pointer};

use super::virtual_memory;
use crate::Shim;
use crate::symbols::{Hidden, c_name};

const SUCCESS: c_int = 0;
const NOT_INITIALIZED: c_int = 3;
/// The releases, as `cuGetProcAddress` numbers them, whose signatures are the ones that are read here.
const KNOWN_VERSIONS: Range<c_int> = 2000..14_000;
/// Before this release, the functions that now end in `_v2` took sizes and addresses of 32 bits.
const FIRST_WIDE_VERSION: c_int = 3020;

/// None takes more than five words, and a function may be given more than it takes.
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> c_int;

#[derive(Clone, Copy)]
enum Effect {
    /// `(address out, bytes, …)`
    Allocates,
    /// `(address out, pitch out, width, rows, …)`
    AllocatesRows,
    /// `(address, …)`
    Frees,
    /// Pinned memory, which counts as part of the heap: `(address out, bytes, …)`
    AllocatesOnHost,
    /// `(address)`
    FreesOnHost,
    /// `(handle out, bytes, properties, …)`
    Creates,
    /// `(address, bytes, offset, handle, …)`
    Maps,
    /// `(handle)`
    Releases,
    /// `(address, bytes)`
    Unmaps,
    /// `(name, function out, version, …)`
    FindsFunction,
}

impl Effect {
    const ALL: [Self; 10] = [
        Self::Allocates,
        Self::AllocatesRows,
        Self::Frees,
        Self::AllocatesOnHost,
        Self::FreesOnHost,
        Self::Creates,
        Self::Maps,
        Self::Releases,
        Self::Unmaps,
        Self::FindsFunction,
    ];

    /// `cuGetProcAddress` takes a name without its suffix, and chooses that by the version.
    fn of_plain_name(name: &[u8], version: c_int) -> Option<Self> {
        let (export, effect) =
            EXPORTS.iter().find(|(export, _)| export.split('_').next().map(str::as_bytes) == Some(name))?;
        let is_narrow = export.ends_with("_v2") && version < FIRST_WIDE_VERSION;
        (KNOWN_VERSIONS.contains(&version) && !is_narrow).then_some(*effect)
    }

    fn of_export(name: &[u8]) -> Option<Self> {
        EXPORTS.iter().find(|(export, _)| export.as_bytes() == name).map(|(_, effect)| *effect)
    }
}

/// Calls the driver and records what it did. The driver's own use of the heap is traced like any other.
unsafe fn call(real: Function, effect: Effect, [a, b, c, d, e]: [usize; 5]) -> c_int {
    // It is forgotten first, or another thread could be given the address before that.
    match effect {
        Effect::Frees => _ = hooks::forget::<Shim>(a),
        Effect::Releases => virtual_memory::releasing(a),
        Effect::Unmaps => virtual_memory::unmapping(a, b),
        _ => {}
    }
    // SAFETY: it gets the caller's arguments, and has written to those that are read once it has succeeded.
    unsafe {
        let written = |address: usize| (address as *const usize).read();
        let mut result = SUCCESS;
        let mut run = || {
            result = real(a, b, c, d, e);
            result == SUCCESS
        };
        // The mappings that the driver makes for pinned memory are the same bytes, and are not recorded.
        match effect {
            Effect::AllocatesOnHost => {
                _ = hooks::allocate::<Shim>(b, || (if run() { written(a) } else { 0 }) as Pointer)
            }
            Effect::FreesOnHost => hooks::release::<Shim>(a as Pointer, || _ = run()),
            _ => _ = run(),
        }
        match effect {
            _ if result != SUCCESS => {}
            Effect::Allocates => add(written(a), b),
            Effect::AllocatesRows => add(written(a), written(b).saturating_mul(d)),
            Effect::Creates => virtual_memory::created(written(a), b, &*(c as *const _)),
            Effect::Maps => virtual_memory::mapped(a, d),
            Effect::FindsFunction => {
                let effect = Effect::of_plain_name(CStr::from_ptr(a as *const c_char).to_bytes(), c as c_int);
                effect.inspect(|effect| (b as *mut usize).write(wrap(written(b), *effect)));
            }
            _ => {}
        }
        result
    }
}

fn add(address: usize, bytes: usize) {
    static CURRENT_DEVICE: Hidden = Hidden::new(c"cuCtxGetDevice");
    let mut number: c_int = 0;
    // SAFETY: it takes a pointer to an `int`, and leaves that alone if it fails.
    unsafe {
        CURRENT_DEVICE.function().map(|get: unsafe extern "C" fn(&mut c_int) -> c_int| get(&mut number))
    };
    hooks::add_on_gpu::<Shim>(address, bytes, number as u8);
}

/// Several times the functions of one effect that a driver has.
const WRAPPERS: usize = 32;
/// For each effect, the functions that have been handed out.
static WRAPPED: [[AtomicUsize; WRAPPERS]; Effect::ALL.len()] =
    [const { [const { AtomicUsize::new(0) }; _] }; _];

unsafe extern "C" fn wrapper<const EFFECT: usize, const INDEX: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
) -> c_int {
    // SAFETY: it was handed out in place of the function that is stored there.
    unsafe {
        let real = std::mem::transmute::<usize, Function>(WRAPPED[EFFECT][INDEX].load(Acquire));
        call(real, Effect::ALL[EFFECT], [a, b, c, d, e])
    }
}

macro_rules! wrappers {
    ($($index:literal)*) => {
        const fn wrappers<const EFFECT: usize>() -> [Function; WRAPPERS] {
            [$(wrapper::<EFFECT, $index>),*]
        }
    };
}
wrappers!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);

fn wrap(real: usize, effect: Effect) -> usize {
    const ALL: [[Function; WRAPPERS]; Effect::ALL.len()] = [
        wrappers::<0>(),
        wrappers::<1>(),
        wrappers::<2>(),
        wrappers::<3>(),
        wrappers::<4>(),
        wrappers::<5>(),
        wrappers::<6>(),
        wrappers::<7>(),
        wrappers::<8>(),
        wrappers::<9>(),
    ];
    let claim = |place: &AtomicUsize| {
        place.compare_exchange(0, real, AcqRel, Acquire).err().is_none_or(|known| known == real)
    };
    let index = WRAPPED[effect as usize].iter().position(claim).filter(|_| real != 0);
    index.map_or(real, |index| ALL[effect as usize][index] as usize)
}

pub fn is_traced(name: &CStr) -> bool {
    name.to_bytes().starts_with(b"cu") && Effect::of_export(name.to_bytes()).is_some()
}

/// What to hand out for a function that a library exports under this name.
pub fn traced(name: &CStr, real: usize) -> usize {
    Effect::of_export(name.to_bytes()).map_or(real, |effect| wrap(real, effect))
}

macro_rules! exports {
    ($($effect:ident: $($name:ident)*;)*) => {
        const EXPORTS: &[(&str, Effect)] = &[$($((stringify!($name), Effect::$effect),)*)*];

        plateau_tracer::export! {$($(
            $name(a: usize, b: usize, c: usize, d: usize, e: usize) -> c_int {
                static REAL: Hidden = Hidden::new(c_name!($name));
                REAL.function().map_or(NOT_INITIALIZED, |real| call(real, Effect::$effect, [a, b, c, d, e]))
            }
        )*)*}
    };
}

exports! {
    Allocates: cuMemAlloc_v2 cuMemAllocManaged cuMemAllocAsync cuMemAllocAsync_ptsz
        cuMemAllocFromPoolAsync cuMemAllocFromPoolAsync_ptsz;
    AllocatesRows: cuMemAllocPitch_v2;
    Frees: cuMemFree_v2 cuMemFreeAsync cuMemFreeAsync_ptsz;
    AllocatesOnHost: cuMemHostAlloc cuMemAllocHost_v2;
    FreesOnHost: cuMemFreeHost;
    Creates: cuMemCreate;
    Maps: cuMemMap;
    Releases: cuMemRelease;
    Unmaps: cuMemUnmap;
    FindsFunction: cuGetProcAddress cuGetProcAddress_v2;
}
