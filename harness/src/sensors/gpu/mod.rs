//! What a process has on GPUs, by their drivers' own counts.

mod drm;
mod nvml;

use super::mappings::Mappings;
use super::process::Process;

/// One process's part at one moment.
#[derive(Debug, PartialEq)]
pub(crate) enum Use {
    None,
    Own(u64),
    /// Its own part is hidden. This is what all processes have on all devices.
    Shared(u64),
    /// It has a device open, and this is why nothing is known of that.
    Unread(String),
    /// It has at least so much, and this is why it may have more.
    Partial(u64, String),
}

impl Use {
    /// Its bytes, and what they are of.
    pub fn figure(&self) -> Option<(u64, &'static str)> {
        match *self {
            Self::Own(bytes) | Self::Partial(bytes, _) => Some((bytes, "GPU memory")),
            Self::Shared(bytes) => Some((bytes, "GPU memory of all processes")),
            Self::None | Self::Unread(_) => None,
        }
    }

    pub fn bytes(&self) -> Option<u64> {
        self.figure().map(|(bytes, _)| bytes)
    }

    /// Why growth could go unseen.
    pub fn gap(self) -> Option<String> {
        if let Self::Unread(reason) | Self::Partial(_, reason) = self { Some(reason) } else { None }
    }
}

pub(crate) struct Devices(Result<nvml::Listing, String>);

impl Devices {
    pub fn read() -> Self {
        Self(nvml::Listing::read())
    }

    pub fn of(&self, process: &Process, mappings: &Mappings) -> Use {
        let listed = self.0.as_ref().ok().and_then(|listing| listing.of_listed(process.pid));
        match (listed, mappings.open_gpu(process)) {
            (Some(used), _) => used,
            (None, None) => Use::None,
            // Under WSL, NVIDIA's driver is reached through this file.
            (None, Some(file)) if file.contains("/dev/nvidia") || file.contains("/dev/dxg") => {
                self.0.as_ref().map_or_else(|cause| Use::Unread(cause.clone()), nvml::Listing::of_unlisted)
            }
            (None, Some(file)) => match drm::bytes(process) {
                None => Use::Unread(format!(
                    "it has {file} open, whose driver does not count memory in /proc/PID/fdinfo"
                )),
                Some(bytes) if file.contains("/dev/kfd") => {
                    Use::Partial(bytes, "not all that ROCm allocates need be in /proc/PID/fdinfo".into())
                }
                Some(bytes) => Use::Own(bytes),
            },
        }
    }
}
