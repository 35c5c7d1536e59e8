//! Device memory, through NVIDIA's management library, which is loaded if it is there.

use std::collections::HashMap;
use std::sync::LazyLock;

use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;

use super::mappings::Mappings;
use super::process::Process;

static LIBRARY: LazyLock<Result<Nvml, NvmlError>> = LazyLock::new(Nvml::init);

/// One process's part at one moment.
pub(crate) enum Use {
    None,
    Own(u64),
    /// Its own part is hidden. This is what all processes have on all devices.
    Shared(u64),
    /// It has a device open, and this is why nothing is known of that.
    Unread(String),
}

impl Use {
    /// Its bytes, and what they are of.
    pub fn figure(&self) -> Option<(u64, &'static str)> {
        match *self {
            Self::Own(bytes) => Some((bytes, "GPU memory")),
            Self::Shared(bytes) => Some((bytes, "GPU memory of all processes")),
            Self::None | Self::Unread(_) => None,
        }
    }

    pub fn bytes(&self) -> Option<u64> {
        self.figure().map(|(bytes, _)| bytes)
    }
}

#[derive(Default)]
struct Listing {
    /// Under the ids that they have outside any container. Some drivers give no figure.
    processes: HashMap<u32, Option<u64>>,
    used_bytes: u64,
}

pub(crate) struct Devices(Result<Listing, String>);

fn list(library: &Nvml) -> Result<Listing, NvmlError> {
    let mut listing = Listing::default();
    for index in 0..library.device_count()? {
        let device = library.device_by_index(index)?;
        listing.used_bytes += device.memory_info()?.used;
        // Vulkan's processes count as graphics. One that is of both kinds has the same figure in each list.
        let lists = [device.running_compute_processes(), device.running_graphics_processes()];
        let processes = HashMap::<_, _>::from_iter(
            lists.into_iter().flatten().flatten().map(|process| (process.pid, process.used_gpu_memory)),
        );
        for (pid, used) in processes {
            let total = listing.processes.entry(pid).or_insert(Some(0));
            *total = total.and_then(|total| {
                if let UsedGpuMemory::Used(bytes) = used { Some(total + bytes) } else { None }
            });
        }
    }
    Ok(listing)
}

impl Devices {
    pub fn read() -> Self {
        let listing =
            LIBRARY.as_ref().map(|library| list(library).map_err(|cause| format!("NVML failed: {cause}")));
        Self(listing.unwrap_or_else(|cause| Err(format!("NVML did not start: {cause}"))))
    }

    pub fn of(&self, process: &Process, mappings: &Mappings) -> Use {
        let own = self.0.as_ref().ok().and_then(|listing| listing.processes.get(&process.pid));
        match (&self.0, own, mappings.open_gpu(process)) {
            (_, None, Some(file)) if !["nvidia", "cuda"].iter().any(|name| file.contains(name)) => {
                Use::Unread(format!("it has {file} open, and only NVIDIA's devices are read"))
            }
            (_, Some(Some(bytes)), _) => Use::Own(*bytes),
            (_, None, None) => Use::None,
            (Err(cause), ..) => Use::Unread(cause.clone()),
            (Ok(listing), None, _) if listing.is_of_this_namespace() => Use::Own(0),
            (Ok(listing), ..) => Use::Shared(listing.used_bytes),
        }
    }
}

impl Listing {
    /// Whether a process that it names can be seen here with a device open, so that ours would be named too.
    fn is_of_this_namespace(&self) -> bool {
        let mut processes = self.processes.keys().filter_map(|pid| Process::open(*pid).ok());
        processes.any(|process| Mappings::default().open_gpu(&process).is_some())
    }
}
