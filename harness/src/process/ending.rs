//! How a program ended.

use std::fmt;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use procfs::FromRead;
use procfs::process::Stat;

use crate::sensors::process::Process;

pub(crate) enum End {
    Success,
    NotStarted(String),
    /// The first line says how, and the others are the last that it wrote.
    Failure(String),
    /// Its parent has taken its status, and the kernel has not kept it.
    Unseen,
}

impl End {
    /// `code` is as a shell gives it.
    pub(super) fn of_status(code: i32) -> Self {
        Self::Failure(match signal_hook::low_level::signal_name(code - 128) {
            _ if code == 0 => return Self::Success,
            Some("SIGKILL") => {
                "it was killed by SIGKILL, which is what the kernel sends when memory runs out".into()
            }
            Some(signal) => format!("it was killed by {signal}"),
            None => format!("it exited with status {code}"),
        })
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotStarted(how) | Self::Failure(how) => how,
            Self::Success | Self::Unseen => "it ended",
        })
    }
}

/// A process that is not the harness's child.
pub(super) struct Stranger {
    process: Process,
    /// Since Linux 6.15, this keeps its status after its parent has taken that.
    handle: Option<OwnedFd>,
    /// Without the right to look into it, /proc gives its status as 0.
    may_read_status: bool,
}

/// The kernel's `pidfd_info`, the request for it, and the bit that asks for the status.
#[repr(C)]
#[derive(Default)]
struct Info {
    mask: u64,
    _ids: [u32; 13],
    status: i32,
}
const GET_INFO: libc::Ioctl = 0xC040_FF0B;
const INFO_EXIT: u64 = 1 << 3;

impl Stranger {
    /// `None` if it is not running.
    pub fn open(pid: u32) -> Option<Self> {
        let process = Process::open(pid).ok().filter(|process| process.status().is_some())?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        let handle = unsafe {
            Some(libc::syscall(libc::SYS_pidfd_open, pid, 0))
                .filter(|fd| *fd >= 0)
                .map(|fd| OwnedFd::from_raw_fd(fd as i32))
        };
        Some(Self { handle, may_read_status: File::open(process.path("auxv")).is_ok(), process })
    }

    /// `None` while it runs, and while it is on its way out.
    pub fn end(&self) -> Option<End> {
        self.process.status().is_none().then_some(())?;
        let stat = Stat::from_file(self.process.path("stat")).ok();
        if stat.as_ref().is_some_and(|stat| !"ZX".contains(stat.state)) {
            return None;
        }
        let status = stat
            .and_then(|stat| stat.exit_code)
            .filter(|_| self.may_read_status)
            .or_else(|| self.kept_status());
        let code = status
            .map(ExitStatus::from_raw)
            .and_then(|status| status.code().or(Some(128 + status.signal()?)));
        Some(code.map_or(End::Unseen, End::of_status))
    }

    fn kept_status(&self) -> Option<i32> {
        let mut info = Info { mask: INFO_EXIT, ..Info::default() };
        // SAFETY: the request's number has the size of the structure.
        let result = unsafe { libc::ioctl(self.handle.as_ref()?.as_raw_fd(), GET_INFO, &mut info) };
        (result == 0 && info.mask & INFO_EXIT != 0).then_some(info.status)
    }
}
