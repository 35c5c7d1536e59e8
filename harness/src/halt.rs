//! What ends a run early.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::units::size;

/// Why a run ended early.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Halt {
    Interrupted,
    /// The subject reached the limit on its memory.
    Full(String),
    Failed(String),
}

impl std::fmt::Display for Halt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Interrupted => f.write_str("the run was interrupted"),
            Self::Full(message) | Self::Failed(message) => f.write_str(message),
        }
    }
}

/// What ends a run from outside.
pub(crate) struct Guard {
    pub interrupt: Arc<AtomicBool>,
    pub max_rss: u64,
}

impl Guard {
    pub fn check(&self, rss_bytes: u64) -> Result<(), Halt> {
        match rss_bytes {
            _ if self.interrupt.load(Ordering::Relaxed) => Err(Halt::Interrupted),
            rss if rss > self.max_rss => Err(Halt::Full(format!(
                "RSS reached {}, over the limit of {}",
                size(rss),
                size(self.max_rss)
            ))),
            _ => Ok(()),
        }
    }
}
