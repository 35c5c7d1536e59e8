//! NVIDIA's devices, through its management library, which is loaded if it is there.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;

use super::Use;
use crate::sensors::mappings::Mappings;
use crate::sensors::process::Process;

static LIBRARY: LazyLock<Result<Nvml, NvmlError>> = LazyLock::new(Nvml::init);

/// The inode of the host's own pid namespace, which the kernel fixes.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
/// The start of the name of the process that holds its clients' memory.
const MPS_SERVER: &str = "nvidia-cuda-mps";

#[derive(Debug, Clone, Default)]
pub(super) struct Listing {
    /// Most drivers give the ids that they have outside any container. Some give no figure.
    processes: HashMap<u32, Option<u64>>,
    /// Whether those ids are the ones that processes have here.
    has_our_ids: bool,
    /// Whether a process may have memory and not be listed.
    may_omit_some: bool,
    /// Of all processes on all devices. A device with unified memory, or a MIG instance, does not say.
    used_bytes: Option<u64>,
}

fn list(library: &Nvml) -> Result<Listing, NvmlError> {
    let mut listing = Listing { used_bytes: Some(0), ..Listing::default() };
    for index in 0..library.device_count()? {
        let device = library.device_by_index(index)?;
        listing.used_bytes =
            listing.used_bytes.zip(device.memory_info().ok()).map(|(sum, memory)| sum + memory.used);
        // Vulkan's processes count as graphics. One that is of several kinds has the same figure in each list.
        let lists = [
            device.running_compute_processes(),
            device.running_graphics_processes(),
            device.mps_running_compute_processes(),
        ];
        // A device or a driver that lacks one of the later lists has no such processes.
        let is_absent =
            |error: &NvmlError| matches!(error, NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_));
        listing.may_omit_some |=
            lists[0].is_err() || lists.iter().any(|list| list.as_ref().is_err_and(|error| !is_absent(error)));
        let processes =
            lists.into_iter().flatten().flatten().map(|process| (process.pid, process.used_gpu_memory));
        for (pid, used) in HashMap::<_, _>::from_iter(processes) {
            let (total, bytes) = (
                listing.processes.entry(pid).or_insert(Some(0)),
                if let UsedGpuMemory::Used(bytes) = used { Some(bytes) } else { None },
            );
            *total = total.zip(bytes).map(|(total, bytes)| total + bytes);
        }
    }
    let here = Vec::from_iter(listing.processes.keys().map(|pid| Process::open(*pid).ok()));
    let is_on_the_host =
        std::fs::metadata("/proc/self/ns/pid").is_ok_and(|namespace| namespace.ino() == HOST_PID_NAMESPACE);
    // In a container, one id may match by chance.
    let has_a_gpu = |process: &Option<Process>| {
        process.as_ref().is_some_and(|process| Mappings::default().open_gpu(process).is_some())
    };
    listing.has_our_ids = !here.is_empty() && (is_on_the_host || here.iter().all(has_a_gpu));
    listing.may_omit_some |=
        here.iter().flatten().any(|process| process.name().is_some_and(|name| name.starts_with(MPS_SERVER)));
    Ok(listing)
}

impl Listing {
    pub fn read() -> Result<Self, String> {
        list(LIBRARY.as_ref().map_err(|cause| format!("NVML did not start: {cause}"))?)
            .map_err(|cause| format!("NVML failed: {cause}"))
    }

    /// `None` if the process is not known to be listed.
    pub fn of_listed(&self, pid: u32) -> Option<Use> {
        let own = self.processes.get(&pid).filter(|_| self.has_our_ids)?;
        Some(own.map_or_else(|| self.of_all(), Use::Own))
    }

    /// For a process that has a device open.
    pub fn of_unlisted(&self) -> Use {
        if self.has_our_ids && !self.may_omit_some { Use::Own(0) } else { self.of_all() }
    }

    fn of_all(&self) -> Use {
        let listed = self
            .processes
            .values()
            .copied()
            .sum::<Option<u64>>()
            .filter(|_| !self.processes.is_empty() && !self.may_omit_some);
        self.used_bytes.or(listed).map_or_else(
            || Use::Unread("NVML gives neither the device's use nor that of its processes".into()),
            Use::Shared,
        )
    }
}
