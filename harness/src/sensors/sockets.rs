//! Which ports a process listens on.

use std::collections::BTreeSet;
use std::fs;

use procfs::net::{TcpNetEntries, TcpState};
use procfs::{FromReadSI, current_system_info};

use super::process::Process;

/// `None` where /proc does not say.
pub(crate) fn listening_ports(process: &Process) -> Option<Vec<u16>> {
    let inode =
        |link| fs::read_link(link).ok()?.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok();
    let own: BTreeSet<u64> = process.entries("fd").into_iter().filter_map(inode).collect();
    let table = |name: &str| {
        TcpNetEntries::from_file(process.path(name), current_system_info()).ok().map(|table| table.0)
    };
    let sockets = table("net/tcp")?.into_iter().chain(table("net/tcp6").unwrap_or_default());
    let listening = sockets.filter(|socket| socket.state == TcpState::Listen && own.contains(&socket.inode));
    Some(listening.map(|socket| socket.local_address.port()).collect())
}

/// Whether it is in a network of its own, as in a container, where its ports have other numbers than here.
pub(crate) fn is_in_another_network(process: &Process) -> bool {
    fs::read_link(process.path("ns/net"))
        .ok()
        .zip(fs::read_link("/proc/self/ns/net").ok())
        .is_some_and(|(its, ours)| its != ours)
}
