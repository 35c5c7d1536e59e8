//! Accepts connections until a signal comes and the requests in hand are answered.

use std::io;
use std::time::{Duration, Instant};

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::state::{Phase, State};

/// A client that takes nothing of what was sent for this long is dropped.
const STALL: Duration = Duration::from_secs(60);
/// So is one that takes this long to send the head of its next request. `axum::serve` would wait for ever.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
/// The most that a connection buffers each way, and so the limit on a request's head.
const BUFFER_BYTES: usize = 16 << 10;
/// Its buffers, of which the one for reading is replaced while the last is still in use, and its tasks.
const CONNECTION_BYTES: usize = 4 * BUFFER_BYTES;
/// `timeout` signals a process and then its group.
const SAME_SIGNAL: Duration = Duration::from_millis(200);

pub(super) struct Signals([Signal; 2]);

impl Signals {
    pub fn new() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn first(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    }

    async fn second(&mut self) {
        let first = Instant::now();
        self.first().await;
        if first.elapsed() < SAME_SIGNAL {
            self.first().await;
        }
    }
}

pub(super) async fn serve(listener: TcpListener, router: Router, mut signals: Signals, state: &State) {
    let open = GracefulShutdown::new();
    let mut accepting = Box::pin(accept(listener, router, state, &open));
    tokio::select! {
        () = &mut accepting => {}
        () = signals.first() => {}
        _ = state.wait_for(|phase| phase == Phase::Failed) => {}
    }
    match state.phase() {
        Phase::Loading => return,
        Phase::Ready => drop(state.phase.send_replace(Phase::Draining)),
        Phase::Draining | Phase::Failed => {}
    }
    if *state.in_hand.borrow() > 0 {
        state.log.line("finishing the requests in hand; a second signal ends them");
    }
    // It goes on listening, so that a load balancer gets a 503 and not a refused connection.
    let (mut in_hand, mut second_signal) = (state.in_hand.subscribe(), Box::pin(signals.second()));
    tokio::select! {
        () = accepting => {}
        _ = in_hand.wait_for(|count| *count == 0) => {}
        () = &mut second_signal => return,
    }
    tokio::select! { () = open.shutdown() => {}, () = second_signal => {} }
}

/// Never ends.
async fn accept(mut listener: TcpListener, router: Router, state: &State, open: &GracefulShutdown) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(BUFFER_BYTES);
    loop {
        // axum's `accept` waits and tries again when descriptors run out.
        let ((stream, _), lease) = (Listener::accept(&mut listener).await, state.budget.lease());
        // While the budget is full, others wait in the kernel's backlog.
        while lease.take(CONNECTION_BYTES).is_err() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        // Both only tune a connection, which works without them.
        let _ = stream.set_nodelay(true);
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(STALL));
        let connection =
            open.watch(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone())));
        tokio::spawn(async move {
            let _whatever_ended_it = connection.await;
            drop(lease);
        });
    }
}
