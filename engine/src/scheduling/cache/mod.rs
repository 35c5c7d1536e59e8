//! Who holds which part of the cache.

pub(crate) mod blocks;
pub(crate) mod window;
