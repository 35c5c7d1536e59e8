//! A process between the harness and the command, so that nothing the command starts outlives the
//! harness, even if the harness is killed outright.
//!
//! It adopts every orphan below it, and only ever signals its own children. Their ids cannot have been
//! reused, since it has not yet waited for them.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{io, thread};

use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGTERM};
use signal_hook::iterator::Signals;

use crate::sensors::process::Process;

/// How long a process has between being asked to end and being made to.
const GRACE: Duration = Duration::from_secs(2);
/// The status of a command that could not be started, as in a shell.
pub(crate) const NOT_STARTED: u8 = 127;

/// Runs `command` until it ends or this process is told to stop, and gives its status as a shell would.
pub(crate) fn run(harness: u32, preload: OsString, command: &[OsString]) -> io::Result<u8> {
    let mut signals = Signals::new([SIGCHLD, SIGTERM, SIGINT, SIGHUP])?;
    // SAFETY: both only set a flag of this process.
    unsafe {
        libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1);
        libc::prctl(libc::PR_SET_PDEATHSIG, SIGTERM);
    }
    if std::os::unix::process::parent_id() != harness {
        return Ok(NOT_STARTED);
    }
    let started = Command::new(&command[0]).args(&command[1..]).env("LD_PRELOAD", preload).spawn();
    let Ok(root) = started
        .map(|child| child.id())
        .inspect_err(|cause| eprintln!("cannot run {}: {cause}", command[0].display()))
    else {
        return Ok(NOT_STARTED);
    };

    let mut status = None;
    for signal in signals.forever() {
        status = status.or(reap(root));
        if signal == SIGTERM || status.is_some() {
            break;
        }
    }
    let (own, deadline, mut asked) = (Process::open(std::process::id())?, Instant::now() + GRACE, Vec::new());
    while let children @ [_, ..] = &own.children()[..] {
        let signal = if Instant::now() < deadline { SIGTERM } else { SIGKILL };
        for &child in children.iter().filter(|child| signal == SIGKILL || !asked.contains(*child)) {
            // SAFETY: it only sends a signal.
            unsafe { libc::kill(child as i32, signal) };
        }
        asked = children.to_vec();
        thread::sleep(Duration::from_millis(5));
        status = status.or(reap(root));
    }
    Ok(status.and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal))).unwrap_or(0)
        as u8)
}

/// Waits for every child that has ended, and gives the status of `root` if it is one.
fn reap(root: u32) -> Option<ExitStatus> {
    let (mut found, mut status) = (None, 0);
    // SAFETY: `status` is a place for an integer.
    while let pid @ 1.. = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
        found = found.or((pid as u32 == root).then(|| ExitStatus::from_raw(status)));
    }
    found
}
