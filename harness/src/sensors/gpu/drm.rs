//! The devices of AMD, Intel and others, by the kernel's DRM client usage stats in /proc/PID/fdinfo.

use std::collections::HashMap;
use std::fs;

use crate::sensors::process::Process;

/// `None` if no descriptor has a count of memory.
pub(super) fn bytes(process: &Process) -> Option<u64> {
    let is_a_device =
        |link: &std::path::PathBuf| fs::read_link(link).is_ok_and(|file| file.starts_with("/dev/dri"));
    let links = process.entries("fd").into_iter().filter(is_a_device);
    total(&Vec::from_iter(
        links.filter_map(|link| fs::read_to_string(process.path("fdinfo").join(link.file_name()?)).ok()),
    ))
}

/// Several descriptors may be of one client.
fn total(descriptors: &[String]) -> Option<u64> {
    let clients = descriptors.iter().filter_map(|text| {
        let fields = HashMap::<_, _>::from_iter(
            text.lines().filter_map(|line| line.split_once(':')).map(|(key, value)| (key, value.trim())),
        );
        // Older amdgpu has only the second form. The cycles of an engine have keys that begin like the first.
        let regions = |prefix: &str| {
            let sizes = fields
                .iter()
                .filter(|(key, _)| key.starts_with(prefix) && !key.starts_with("drm-total-cycles-"));
            sizes.filter_map(|(_, value)| size(value)).reduce(u64::saturating_add)
        };
        Some((
            [fields.get("drm-pdev").copied(), fields.get("drm-client-id").copied()],
            regions("drm-total-").or_else(|| regions("drm-memory-"))?,
        ))
    });
    HashMap::<_, _>::from_iter(clients).into_values().reduce(u64::saturating_add)
}

fn size(value: &str) -> Option<u64> {
    value.parse::<bytesize::ByteSize>().ok().map(|size| size.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_client_counts_once_with_all_its_regions() {
        let intel = "pos:\t0\ndrm-driver:\txe\ndrm-client-id:\t3\ndrm-pdev:\t0000:03:00.0\ndrm-total-system:\t0\ndrm-total-gtt:\t192 KiB\n\
                     drm-total-vram0:\t20 MiB\ndrm-resident-vram0:\t20 MiB\ndrm-total-cycles-rcs:\t7655183225\n";
        let amd = "drm-driver:\tamdgpu\ndrm-pdev:\t0000:0b:00.0\ndrm-client-id:\t3\ndrm-memory-vram:\t1000 KiB\ndrm-memory-gtt: \t8 KiB\n";
        assert_eq!(total(&[intel, intel, amd].map(String::from)), Some((20 << 20) + (1200 << 10)));
        assert_eq!(total(&["drm-driver:\ti915\ndrm-engine-render:\t9 ns\n".into()]), None);
    }
}
