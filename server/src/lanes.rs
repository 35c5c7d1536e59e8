//! Turns on the threads that work away from the one that serves every connection.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::error::ApiError;

/// Work that can be slow has lanes of its own, so quick work never waits for it.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    Small,
    Large,
    Grammar,
}

/// The threads of each lane, in that order.
const WIDTHS: [usize; 3] = [2, 1, 1];

pub(super) struct Lanes([Arc<Semaphore>; 3]);

impl Lanes {
    pub fn new() -> Self {
        Self(WIDTHS.map(|width| Arc::new(Semaphore::new(width))))
    }

    pub fn threads() -> usize {
        WIDTHS.iter().sum()
    }

    pub async fn run<T: Send + 'static>(
        &self,
        lane: Lane,
        work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let turn = self.0[lane as usize].clone().acquire_owned().await;
        // The turn goes with the work, which can outlast its client.
        let (outcome, _turn) =
            tokio::task::spawn_blocking(|| (work(), turn)).await.map_err(|_| ApiError::internal())?;
        outcome
    }
}
