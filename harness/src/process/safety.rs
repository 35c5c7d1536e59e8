//! Whether attaching to a process can be shown to be safe. All of it is read before the process is touched.

use std::fs;
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use plateau_tracer::protocol::SOCKET_VARIABLE;

use crate::sensors::image::Image;
use crate::sensors::memory::Memory;
use crate::sensors::process::Process;
use crate::sensors::sockets;

/// Gives the code of its allocator, if that is a library other than glibc.
pub(super) fn check(process: &Process, memory: &Memory) -> Result<Vec<Range<usize>>> {
    ensure!(!is_static(process)?, "it does not use glibc as a library");
    ensure!(
        !sockets::is_in_another_network(process),
        "it is in another network namespace; run the harness in its container, or in one that shares its network"
    );
    let variables = fs::read(process.path("environ"))?;
    ensure!(
        memchr::memmem::find(&variables, SOCKET_VARIABLE.to_bytes()).is_none(),
        "it was started by a harness"
    );
    for thread in process.entries("task") {
        ensure!(
            !field(&thread, "x86_Thread_features").is_some_and(|features| features.contains("shstk")),
            "it has a shadow stack"
        );
        ensure!(
            !has_filter_of_its_own(&thread),
            "it has a seccomp filter that the harness lacks, which may kill it for a system call of the tracer's"
        );
    }

    let program = process.program();
    let has_malloc = |image: &Image| {
        !is_glibc(image)
            && !image.name().contains("plateau_shim")
            && ["malloc", "free"].iter().any(|name| image.exported(name).is_some())
    };
    let allocators = Vec::from_iter(Image::all(memory).filter(has_malloc));
    ensure!(
        !allocators.iter().any(|image| Path::new(image.path) == program),
        "its program defines a malloc of its own"
    );
    Ok(allocators.iter().flat_map(Image::code).collect())
}

fn is_glibc(image: &Image) -> bool {
    ["libc.so", "libc-2", "ld-"].iter().any(|name| image.name().starts_with(name))
}

/// A static program that calls `dlopen` has a second glibc, whose functions are not safe on its threads.
fn is_static(process: &Process) -> Result<bool> {
    let facts = fs::read(process.path("auxv"))?;
    let mut words = facts.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word));
    let mut pairs = std::iter::from_fn(|| words.next().zip(words.next()));
    let is_the_loader =
        process.program().file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"ld-"));
    Ok(pairs.any(|pair| pair == (libc::AT_BASE, 0)) && !is_the_loader)
}

fn field(thread: &Path, name: &str) -> Option<String> {
    let status = fs::read(thread.join("status")).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

/// What a filter allows cannot be read without stopping the thread. But a container gives all its processes the same one,
/// and the harness makes the tracer's calls under it too. Before Linux 5.9 filters are not counted.
fn has_filter_of_its_own(thread: &Path) -> bool {
    let (own, filters) = (Path::new("/proc/self"), |thread| field(thread, "Seccomp_filters"));
    let container = |thread: &Path| fs::read_link(thread.join("ns/mnt")).ok();
    match field(thread, "Seccomp").as_deref() {
        None | Some("0") => false,
        Some("2") => {
            filters(thread).is_none()
                || filters(thread) != filters(own)
                || container(thread) != container(own)
        }
        Some(_) => true,
    }
}
