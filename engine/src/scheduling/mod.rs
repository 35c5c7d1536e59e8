//! Which tokens of which requests run next, and where their state is cached. Nothing here sees an activation.

pub(crate) mod cache;
pub(crate) mod disk;
pub(crate) mod draft;
mod draft_tokens;
pub(crate) mod scheduler;
pub(crate) mod sequence;
pub(crate) mod step;
mod text;
