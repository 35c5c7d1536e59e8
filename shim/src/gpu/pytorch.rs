//! PyTorch's tensors on a GPU. Its caching allocator tells its profiler of each, whether or not that is running.

use std::ffi::CStr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use plateau_tracer::hooks;

use crate::Shim;
use crate::link::shared;
use crate::symbols::Hidden;

/// `c10::reportMemoryUsageToProfiler(void*, int64_t, size_t, size_t, c10::Device)`
pub const REPORT: &CStr = c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
/// `c10::DeviceType::CUDA`, which builds for ROCm report too.
const CUDA: u8 = 1;

#[repr(C)]
#[derive(Clone, Copy)]
struct Device {
    kind: u8,
    number: u8,
}

type Report = unsafe extern "C-unwind" fn(usize, i64, usize, usize, Device);

static HAS_REPORTED: AtomicBool = AtomicBool::new(false);

/// Whether it has put a tensor on a GPU.
pub(super) fn has_reported() -> bool {
    HAS_REPORTED.load(Relaxed)
}

plateau_tracer::export! {
    _ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE(
        address: usize, change: i64, allocated: usize, reserved: usize, device: Device
    ) -> () {
        static NEXT: Hidden = Hidden::new(REPORT);
        match change {
            _ if device.kind != CUDA => {}
            1.. => hooks::add_on_gpu::<Shim>(address, change as usize, device.number),
            _ => _ = hooks::forget::<Shim>(address),
        }
        if device.kind == CUDA {
            HAS_REPORTED.store(true, Relaxed);
            if let Some(totals) = shared().and_then(|shared| shared.pytorch.get(usize::from(device.number))) {
                totals.tensor_bytes.store(allocated as u64, Relaxed);
                totals.reserved_bytes.store(reserved as u64, Relaxed);
            }
        }
        NEXT.function::<Report>().inspect(|report| report(address, change, allocated, reserved, device));
    }
}
