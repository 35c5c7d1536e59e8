//! What is left in a HotSpot heap after its collections, from the counters that it publishes for `jstat`.
//!
//! The heap's pages say little: the collector spreads garbage over as many as it likes.

use std::fs;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use super::mappings::Mappings;
use super::process::Process;

/// They have a JVM take commands from its start, so that no signal is needed, and leave no garbage in place.
pub(crate) const OPTIONS: &str = "-XX:+StartAttachListener -XX:MarkSweepDeadRatio=0";
/// The JVM runs for this many times as long as it collects for the harness.
const TIME_SHARE: u32 = 4;
/// With compressed pointers, which are the default up to this size, the heap lies below this address.
const HEAP_END: usize = 32 << 30;

#[derive(Default, Clone, Copy)]
pub(crate) struct Counters {
    /// In the old generation and among the survivors.
    pub used_bytes: u64,
    pub collections: u64,
    /// Those that looked at the old generation.
    pub old_collections: u64,
}

#[derive(Default)]
pub(crate) struct Jvm {
    /// It has a thread, since the JVM may be standing still for the reading that began it.
    collection: Option<JoinHandle<Option<Counters>>>,
    after_last: Option<Counters>,
}

impl Jvm {
    /// Takes the heap out of `mappings`, and gives its resident bytes too. `None` leaves them as they are.
    pub fn read(
        &mut self,
        process: &Process,
        mappings: &mut Mappings,
        may_collect: bool,
    ) -> Option<(Counters, u64)> {
        let file = mappings
            .all
            .iter()
            .find_map(|mapping| mapping.path.as_ref().filter(|path| path.contains("/hsperfdata_")))?;
        let (file, socket) =
            (process.path(format!("root{file}")), process.path(format!("root/tmp/.java_pid{}", process.pid)));
        let finished = self.collection.take_if(|collection| collection.is_finished());
        self.after_last = finished.and_then(|collection| collection.join().ok()?).or(self.after_last);
        let counters = self.after_last.or_else(|| parse(&fs::read(&file).ok()?))?;
        if may_collect && self.collection.is_none() {
            self.collection = Some(thread::spawn(move || collect(&socket, &file)));
        }
        let heap = mappings
            .all
            .extract_if(.., |mapping| mapping.path.is_none() && mapping.addresses.end <= HEAP_END);
        Some((counters, heap.map(|mapping| mapping.rss_bytes).reduce(|all, bytes| all + bytes)?))
    }
}

/// Does what `jcmd PID GC.run` does, if the JVM is listening, and then leaves it in peace for a while.
fn collect(socket: &Path, counters: &Path) -> Option<Counters> {
    let (mut stream, began) = (UnixStream::connect(socket).ok()?, Instant::now());
    stream.write_all(b"1\0jcmd\0GC.run\0\0\0").and_then(|()| io::copy(&mut stream, &mut io::sink())).ok()?;
    let counters = parse(&fs::read(counters).ok()?);
    thread::sleep(began.elapsed() * TIME_SHARE);
    counters
}

/// A header gives the place and number of the entries. Each has its length, and the places of its name and value.
fn parse(bytes: &[u8]) -> Option<Counters> {
    let number = |at: usize| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
    let (mut counters, mut entry) = (Counters::default(), number(24)?);
    for _ in 0..number(28)?.min(bytes.len()) {
        let name = std::ffi::CStr::from_bytes_until_nul(bytes.get(entry + number(entry + 4)?..)?)
            .ok()?
            .to_str()
            .ok()?;
        let value = || Some(u64::from_ne_bytes(*bytes.get(entry + number(entry + 16)?..)?.first_chunk()?));
        match Vec::from_iter(name.split('.'))[..] {
            ["sun", "gc", "generation", "0", "space", "0", "used"] => {}
            ["sun", "gc", "generation", _, "space", _, "used"] => counters.used_bytes += value()?,
            ["sun", "gc", "collector", number, "invocations"] => {
                counters.collections += value()?;
                counters.old_collections += if number == "0" { 0 } else { value()? };
            }
            _ => {}
        }
        entry += number(entry)?;
    }
    Some(counters)
}
