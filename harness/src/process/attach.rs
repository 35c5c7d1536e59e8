//! Loads the shim into a process that is already running, and has it start tracing.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};

use super::remote_call::{Call, try_call};
use super::safety;
use crate::sensors::image::Image;
use crate::sensors::mappings::Mappings;
use crate::sensors::memory::Memory;
use crate::sensors::process::Process;
use crate::verbose::verbose;

/// For each step.
const PATIENCE: Duration = Duration::from_secs(10);
/// `mov $15, %rax; syscall`, which glibc has for the end of a signal handler.
const SIGRETURN: &[u8] = b"\x48\xc7\xc0\x0f\x00\x00\x00\x0f\x05";

pub(super) fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        if let Some(result) = attempt()? {
            return Ok(result);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    bail!("{what} in {} s", PATIENCE.as_secs())
}

fn refusal(process: &Process, cause: io::Error) -> anyhow::Error {
    let status = fs::read_to_string(process.path("status")).unwrap_or_default();
    let tracer = status.lines().find_map(|line| line.strip_prefix("TracerPid:")).map(str::trim);
    match tracer {
        _ if cause.kind() != io::ErrorKind::PermissionDenied => cause.into(),
        Some(tracer) if tracer != "0" => anyhow!("process {tracer} is tracing it already"),
        _ => anyhow!(
            "it is not permitted. Run the harness with sudo; or, as the same user, after `sudo sysctl \
             kernel.yama.ptrace_scope=0`. A container needs --cap-add SYS_PTRACE"
        ),
    }
}

fn find<T>(process: &Process, search: impl Fn(&Memory, Image) -> Option<T>) -> Result<Option<T>> {
    let mappings = Mappings::read(process);
    let memory = Memory::open(process, &mappings).map_err(|cause| refusal(process, cause))?;
    Ok(Image::all(&memory).find_map(|image| search(&memory, image)))
}

/// `socket` is the name that the harness listens at.
pub(super) fn attach(process: &Process, shim: &[u8], socket: &str) -> Result<()> {
    let exported = |library: &str, name: &str| {
        find(process, |_, image| image.name().contains(library).then(|| image.exported(name))?)
    };
    let sigreturn = |memory: &Memory, image: Image| {
        let is_glibc = image.name().starts_with("libc.so.6") || image.name().starts_with("libc-2");
        let mut code = image.code().filter(|_| is_glibc);
        code.find_map(|code| Some(code.start + memchr::memmem::find(&memory.bytes(code), SIGRETURN)?))
    };
    let mappings = Mappings::read(process);
    let memory = Memory::open(process, &mappings).map_err(|cause| refusal(process, cause))?;
    let allocator = safety::check(process, &memory)?;
    let way_back = find(process, sigreturn)?.context("it does not use glibc as a library")?;
    let call = |function: usize, text: &str, number: i32| {
        let call = Call { function, text, number: number as u64, way_back, allocator: &allocator };
        wait_for("none of its threads came to a safe point", || {
            Ok(try_call(process, &call).map_err(|cause| refusal(process, cause))?.then_some(()))
        })
    };

    // A library cannot be unloaded safely, so this build's stays for the next attach.
    let mut hasher = DefaultHasher::new();
    shim.hash(&mut hasher);
    let name = format!("plateau_shim-{:016x}", hasher.finish());
    if exported(&name, "plateau_attach")?.is_none() {
        let of_glibc =
            |name: &str| Ok::<_, anyhow::Error>(exported("libc.so", name)?.or(exported("libc-", name)?));
        let open =
            of_glibc("dlopen")?.or(of_glibc("__libc_dlopen_mode")?).context("its glibc has no dlopen")?;
        // The file is its own, so it needs no right to any of ours.
        let is_ours = |link: &std::path::PathBuf| {
            fs::read_link(link).is_ok_and(|file| file.to_string_lossy().contains(&name))
        };
        let file = || process.entries("fd").into_iter().find(is_ours);
        if file().is_none() {
            call(
                of_glibc("memfd_create")?.context("its glibc is older than 2.27")?,
                &name,
                libc::MFD_CLOEXEC as i32,
            )?;
        }
        let file = wait_for("it made no file for the tracer", || Ok(file()))?;
        // It is not cut first, since a harness that was killed may have left the process loading it.
        io::Write::write_all(&mut fs::File::options().write(true).open(&file)?, shim)?;
        call(
            open,
            &format!("/proc/self/fd/{}", file.file_name().unwrap_or_default().display()),
            libc::RTLD_NOW,
        )?;
    }
    let is_ready = |memory: &Memory, image: Image| {
        let has_started =
            image.name().contains(&name) && memory.byte(image.exported("PLATEAU_IS_LOADED")?) != 0;
        has_started.then(|| image.exported("plateau_attach"))?
    };
    verbose!("attaching to process {}", process.pid);
    call(wait_for("it did not load the tracer", || find(process, is_ready))?, socket, 0)
}
