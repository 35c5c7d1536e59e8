//! Stands in for a service as a container's entry point, and keeps it going whatever becomes of the monitor.
//!
//! There are three processes. This one only passes on signals and the exit status. Its child is the monitor, whose child is the
//! service: under Yama, only an ancestor may attach without a capability. The monitor never reaps the service, which becomes this
//! one's child when the monitor ends, alive or with its status.

use std::ffi::{OsString, c_int};
use std::fs::File;
use std::io::{self, PipeWriter, Read};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use super::ending::Stranger;
use crate::verbose::say;

/// How long the monitor has for its last report.
const LAST_REPORT: Duration = Duration::from_secs(4);
const TICK: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 250_000_000 };
/// These stop and continue the whole job by themselves.
const JOB_CONTROL: [c_int; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];

/// Starts the command, and calls `monitor` with its id in a process of its own. This process must have no other thread.
pub(crate) fn run(command: &[OsString], monitor: impl FnOnce(u32)) -> ! {
    let mut service = Command::new(&command[0]);
    service.args(&command[1..]);
    // SAFETY: the sets are plain data, and are filled in by these calls.
    let (blocked, usual) = unsafe {
        let (mut blocked, mut usual) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut blocked);
        JOB_CONTROL.into_iter().for_each(|signal| _ = libc::sigdelset(&mut blocked, signal));
        libc::sigprocmask(libc::SIG_BLOCK, &blocked, &mut usual);
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1);
        (blocked, usual)
    };
    // SAFETY: the call is safe between a fork and an exec.
    unsafe {
        service.pre_exec(move || Ok(_ = libc::sigprocmask(libc::SIG_SETMASK, &usual, std::ptr::null_mut())))
    };

    let supervisor = std::process::id();
    if let Ok((mut reader, writer)) = io::pipe() {
        // SAFETY: there is no other thread.
        let monitor_pid = unsafe { libc::fork() };
        if monitor_pid == 0 {
            drop(reader);
            start_and_monitor(service, writer, supervisor, monitor);
        }
        drop(writer);
        let mut pid = Vec::new();
        // The pipe closes when the service has been executed. With nothing in it, or with more than its id, that failed.
        if let Ok(pid) = reader.read_to_end(&mut pid).map(|_| pid).unwrap_or_default().try_into() {
            drop(reader);
            supervise(c_int::from_ne_bytes(pid), monitor_pid, &blocked);
        }
    }
    let cause = service.exec();
    eprintln!("error: cannot run {}: {cause}", command[0].display());
    std::process::exit(if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

fn start_and_monitor(
    mut service: Command,
    mut pipe: PipeWriter,
    supervisor: u32,
    monitor: impl FnOnce(u32),
) -> ! {
    let fd = pipe.as_raw_fd();
    // SAFETY: these calls are safe between a fork and an exec. The service tells its own id, so that it is never left unknown.
    unsafe {
        service.pre_exec(move || {
            Ok(_ = libc::write(fd, libc::getpid().to_ne_bytes().as_ptr().cast(), size_of::<c_int>()))
        })
    };
    let started = service.spawn();
    _ = started.is_err().then(|| io::Write::write(&mut pipe, &[0]));
    drop(pipe);
    // SAFETY: they only change this process's own settings. Input and output are the service's alone.
    let has_supervisor = unsafe {
        if let Ok(nothing) = File::options().read(true).write(true).open("/dev/null") {
            libc::dup2(nothing.as_raw_fd(), libc::STDIN_FILENO);
            libc::dup2(nothing.as_raw_fd(), libc::STDOUT_FILENO);
        }
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        libc::getppid() as u32 == supervisor
    };
    if let Some(service) = started.ok().filter(|_| has_supervisor) {
        monitor(service.id());
    }
    // SAFETY: a look's thread may still be running, so nothing is torn down.
    unsafe { libc::_exit(0) }
}

fn supervise(service: c_int, monitor: c_int, signals: &libc::sigset_t) -> ! {
    let (stranger, mut monitor, mut ended_at) = (Stranger::open(service as u32), Some(monitor), None);
    loop {
        // SAFETY: each call gets a place for its result, and signals go only to processes that have not been reaped.
        unsafe {
            let (mut info, mut status): (libc::siginfo_t, c_int) = (std::mem::zeroed(), 0);
            let signal = libc::sigtimedwait(signals, &mut info, &TICK);
            // A terminal signals the whole job, and so the service too. Only its hang-up goes to the leader of the session alone.
            let is_for_all = info.si_code == libc::SI_KERNEL
                && !(signal == libc::SIGHUP && libc::getsid(0) == libc::getpid());
            if signal > 0 && signal != libc::SIGCHLD && !is_for_all {
                libc::kill(service, signal);
            }
            while let ended @ 1.. = libc::waitpid(-1, &mut status, libc::WNOHANG) {
                if ended == service {
                    exit_as(status);
                }
                if monitor.take_if(|monitor| *monitor == ended).is_some() && status != 0 && ended_at.is_none()
                {
                    say(format_args!("the monitor has died, and the service goes on without it"));
                }
            }
            if monitor.is_none()
                && libc::kill(service, 0) != 0
                && io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH)
            {
                say(format_args!(
                    "the service ended just as it was being attached to, and its exit status is lost"
                ));
                libc::_exit(1);
            }
            if stranger.as_ref().is_none_or(|service| service.end().is_some())
                && ended_at.get_or_insert_with(Instant::now).elapsed() > LAST_REPORT
            {
                monitor.inspect(|monitor| _ = libc::kill(*monitor, libc::SIGKILL));
            }
        }
    }
}

/// A container's first process cannot be killed by a signal of its own, and exits as a shell would.
fn exit_as(status: c_int) -> ! {
    // SAFETY: they only end this process. The service's core has been dumped, and this one's is not wanted.
    unsafe {
        if libc::WIFSIGNALED(status) {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            let (signal, mut none) = (libc::WTERMSIG(status), std::mem::zeroed());
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
            libc::sigemptyset(&mut none);
            libc::sigaddset(&mut none, signal);
            libc::sigprocmask(libc::SIG_UNBLOCK, &none, std::ptr::null_mut());
            libc::_exit(128 + signal);
        }
        libc::_exit(libc::WEXITSTATUS(status))
    }
}
