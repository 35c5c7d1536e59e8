//! Why a process has no table.

use std::io;

/// What keeps a process from being traced.
pub(super) enum Obstacle {
    /// It is a fork of a traced one, and gets a table once it allocates.
    IdleFork,
    /// Its table could not be made, or mapped here.
    NoTable(io::Error),
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "attaching is for x86-64"))]
    Refused(String),
}

pub(super) fn no_table(cause: &io::Error) -> String {
    let hint = match cause.raw_os_error() {
        Some(libc::ENOMEM) => "; they start at 32 MiB of address space, which `ulimit -v` limits",
        Some(libc::EFBIG) => "; they are in a sparse file of 4 GiB, which `ulimit -f` must allow",
        _ => "",
    };
    format!("could not be given the tracer's tables: {cause}{hint}")
}
