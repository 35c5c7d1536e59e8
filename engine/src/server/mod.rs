//! An OpenAI-compatible HTTP server. One thread steps the engine, and another does all the networking.

mod access;
mod answer;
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
use std::time::Duration;

pub use access::Access;
use axum::serve::ListenerExt;
use plateau_models::ChatTemplate;
use tokio::signal::unix::{SignalKind, signal};

use crate::Engine;

/// A client that takes nothing of what was sent for this long is dropped.
const STALL: Duration = Duration::from_secs(60);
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
        runtime.block_on(async {
            let (mut terminate, mut interrupt) =
                (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            let address = listener.local_addr()?;
            listener.set_nonblocking(true)?;
            let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| {
                // Both only tune a connection, which works without them.
                let _ = stream.set_nodelay(true);
                #[cfg(target_os = "linux")]
                let _ = socket2::SockRef::from(&*stream).set_tcp_user_timeout(Some(STALL));
            });
            let (state, (drain, draining)) =
                (Arc::new(routes::State::start(self)?), tokio::sync::oneshot::channel());
            let serving = axum::serve(listener, routes::router(state))
                .with_graceful_shutdown(async { draining.await.unwrap_or(()) });
            eprintln!("listening on http://{address}");
            let signals = async {
                let mut next =
                    async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
                next().await;
                let _ = drain.send(());
                next().await;
            };
            tokio::select! { served = serving => served, () = signals => Ok(()) }
        })
    }
}
