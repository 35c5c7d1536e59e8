//! An HTTP server for OpenAI's, Anthropic's and llama-server's APIs, whose requests share one budget of memory.
//!
//! One thread steps the engine, another does all the networking, a few parse and tokenize, and each grammar
//! that is being followed has one. A body goes from
//! `intake` through one of the `dialects` to a `query`, which the `worker` runs; its tokens are gathered into an
//! `answer`, whose events the dialect writes.

mod access;
#[doc(hidden)]
pub mod answer;
#[doc(hidden)]
pub mod budget;
mod connections;
#[doc(hidden)]
pub mod dialects;
#[doc(hidden)]
pub mod error;
mod exchange;
#[doc(hidden)]
pub mod grammar;
mod heap;
mod intake;
mod lanes;
mod line_limits;
mod log;
mod metrics;
mod prometheus;
#[doc(hidden)]
pub mod query;
mod reply;
mod routes;
mod setup;
mod state;
mod steering;
mod worker;

use std::collections::BTreeMap;
use std::io;
use std::net::TcpListener;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

pub use access::Access;
use budget::Budget;
use connections::Signals;
pub use heap::Heap;
use lanes::Lanes;
use log::Log;
use serde_json::{Value, json};
#[doc(hidden)]
pub use setup::Setup;
pub use setup::{Defaults, Loaded};
use state::{Phase, Service, State};
use tokio::sync::{Semaphore, watch};
use worker::Worker;

use plateau_engine::{Engine, Footprint, Purpose};

const LAST_SAVE: Duration = Duration::from_secs(5);

pub struct Server {
    pub access: Access,
    /// The most sequences that may wait. Beyond it the answer is 429.
    pub max_queue: usize,
    /// The budget of all requests and connections together.
    pub request_memory: usize,
    pub logs_requests: bool,
    pub heap: Heap,
}

/// However the engine's thread ends, the server must stop saying that it is well.
struct Watchdog(Arc<State>);

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.0.phase.send_replace(Phase::Failed);
    }
}

impl Server {
    /// Answers probes while `load` runs, and then serves until SIGTERM or SIGINT. It finishes the requests that it
    /// has, unless a second signal comes. If the engine panics, that is an error.
    pub fn run<E: From<io::Error> + Send + 'static>(
        self,
        listener: TcpListener,
        load: impl FnOnce() -> Result<Loaded, E> + Send + 'static,
    ) -> Result<(), E> {
        (self.heap.return_freed_pages)();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(Lanes::threads())
            .build()?;
        let (_context, address) = (runtime.enter(), listener.local_addr()?);
        listener.set_nonblocking(true)?;
        let (listener, signals) = (tokio::net::TcpListener::from_std(listener)?, Signals::new()?);
        let state = Arc::new(State {
            access: self.access,
            budget: Budget::new(self.request_memory),
            lanes: Lanes::new(),
            metrics: Default::default(),
            heap: self.heap,
            log: Log::start()?,
            logs_requests: self.logs_requests,
            phase: watch::Sender::new(Phase::Loading),
            in_hand: watch::Sender::new(0),
            service: OnceLock::new(),
        });

        let watchdog = Watchdog(state.clone());
        let thread =
            std::thread::Builder::new().name("plateau-engine".into()).stack_size(grammar::STACK_BYTES);
        let engine = thread.spawn(move || {
            let (state, (jobs, queue)) = (&watchdog.0, mpsc::channel());
            let (setup, engine) = Setup::new(load()?, state.heap);
            let (sequences, memory) = (engine.max_running(), engine_memory(&engine));
            let (worker, capacity) = (Worker::new(engine, state.metrics.clone()), sequences + self.max_queue);
            let (setup, created, places) =
                (Arc::new(setup), answer::unix_time(), Arc::new(Semaphore::new(capacity)));
            state.service.get_or_init(|| Service {
                setup,
                created,
                jobs,
                sequences,
                capacity,
                places,
                memory,
            });
            state.phase.send_replace(Phase::Ready);
            state.log.line(&format!("listening on http://{address}"));
            worker.run(&queue);
            drop(watchdog);
            Ok(())
        })?;

        runtime.block_on(connections::serve(listener, routes::router(state.clone()), signals, &state));
        finish_saving(&state);
        state.log.flush();
        if state.phase() != Phase::Failed {
            return Ok(());
        }
        engine.join().unwrap_or_else(|_| Err(io::Error::other("the engine has panicked").into()))
    }
}

/// Gives the disk cache a moment to write what the last requests computed.
fn finish_saving(state: &State) {
    let deadline = Instant::now() + LAST_SAVE;
    let is_saving =
        || state.phase() != Phase::Failed && state.metrics.lock().counters.disk.unsaved_entries > 0;
    while is_saving() && *state.in_hand.borrow() == 0 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn engine_memory(engine: &Engine) -> Value {
    let (mut by_role, footprint) = (BTreeMap::<String, u64>::new(), Footprint::of(engine.regions()));
    for region in engine.regions() {
        if let Purpose::Weights(role) = region.purpose {
            *by_role.entry(role.part().into()).or_default() += region.size.0;
        }
    }
    json!({
        "device": footprint.device.to_string(),
        "weights_bytes": footprint.weights.0, "weights_by_role": by_role, "kv_cache_bytes": footprint.kv_cache.0,
        "scratch_bytes": footprint.scratch.0, "tokenizer_bytes": engine.tokenizer().heap_bytes().0,
    })
}
