//! What `--verbose` says, on standard error.

use std::fmt::Arguments;
use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::printable::printable;

static IS_ON: AtomicBool = AtomicBool::new(false);

#[cfg(feature = "cli")]
pub fn set(is_on: bool) {
    IS_ON.store(is_on, Relaxed);
}

pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// Writes a line of the harness's own among those of the program.
pub fn say(line: Arguments) {
    // A closed log is no reason to lose the run.
    let _ = io::stderr().write_all(format!("harness: {}\n", printable(&line.to_string())).as_bytes());
}

macro_rules! verbose {
    ($($line:tt)*) => {
        if crate::verbose::is_on() {
            crate::verbose::say(format_args!($($line)*));
        }
    };
}
pub(crate) use verbose;
