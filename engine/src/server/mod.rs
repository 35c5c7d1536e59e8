//! An OpenAI-compatible HTTP server. One thread steps the engine, and another does all the networking.

mod access;
mod answer;
mod connections;
mod error;
mod fields;
mod metrics;
#[doc(hidden)]
pub mod query;
mod routes;
mod worker;

use std::io;
use std::net::TcpListener;
use std::sync::Arc;

pub use access::Access;
use plateau_models::ChatTemplate;

use crate::Engine;

/// Threads that parse and tokenize, which also bounds the memory that takes.
const PARSING_THREADS: usize = 2;

/// The allocator's figures in bytes, by name. Only the program knows its allocator.
pub type HeapFigures = fn() -> Vec<(&'static str, u64)>;

pub struct Server {
    pub engine: Engine,
    /// The name that clients see.
    pub model: String,
    pub template: ChatTemplate,
    pub access: Access,
    /// The most sequences that may be running or waiting. Beyond it the answer is 429.
    pub capacity: usize,
    pub heap_figures: HeapFigures,
}

impl Server {
    /// Serves until SIGTERM or SIGINT, and then finishes the requests that it has. A second signal ends it at once.
    pub fn run(self, listener: TcpListener) -> io::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(PARSING_THREADS)
            .build()?;
        listener.set_nonblocking(true)?;
        let router = routes::router(Arc::new(routes::State::start(self)?));
        runtime.block_on(async {
            connections::serve(tokio::net::TcpListener::from_std(listener)?, router).await
        })
    }
}
