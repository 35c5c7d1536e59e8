//! What all connections share.

use std::sync::{Arc, OnceLock, mpsc};

use axum::http::StatusCode;
use serde_json::Value;
use tokio::sync::{Semaphore, watch};

use super::access::Access;
use super::budget::Budget;
use super::error::ApiError;
use super::heap::Heap;
use super::lanes::Lanes;
use super::log::Log;
use super::metrics::SharedMetrics;
use super::setup::Setup;
use super::worker::Job;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Loading,
    Ready,
    /// A signal has come. The requests in hand are being finished.
    Draining,
    /// The model did not load, or the engine's thread has panicked.
    Failed,
}

impl Phase {
    pub fn check(self) -> Result<(), ApiError> {
        let (code, message) = match self {
            Self::Ready => return Ok(()),
            Self::Loading => ("loading", "the model is loading"),
            Self::Draining => ("draining", "the server is shutting down"),
            Self::Failed => ("engine_stopped", "the engine has stopped"),
        };
        Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, code, message))
    }
}

pub(super) struct State {
    pub access: Access,
    pub budget: Arc<Budget>,
    pub lanes: Lanes,
    pub metrics: SharedMetrics,
    pub heap: Heap,
    pub log: Log,
    pub logs_requests: bool,
    pub phase: watch::Sender<Phase>,
    /// How many requests have yet to be answered in full.
    pub in_hand: watch::Sender<usize>,
    /// Set before the phase is `Ready`.
    pub service: OnceLock<Service>,
}

/// What there is once the model has loaded.
pub(super) struct Service {
    pub setup: Arc<Setup>,
    pub created: u64,
    pub jobs: mpsc::Sender<Job>,
    /// The sequences that run at once, and those that may be running or waiting.
    pub sequences: usize,
    pub capacity: usize,
    pub places: Arc<Semaphore>,
    /// The engine's part of `/memory`, which never changes.
    pub memory: Value,
}

impl State {
    pub fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    pub async fn wait_for(&self, wanted: impl Fn(Phase) -> bool) -> Phase {
        *self.phase.subscribe().wait_for(|phase| wanted(*phase)).await.expect("the sender is here")
    }

    /// For handlers, which run only after loading.
    pub fn service(&self) -> &Service {
        self.service.get().expect("the model has loaded")
    }
}
