//! Accepts connections until a signal comes, and then waits for those that are open.

use std::io;
use std::time::{Duration, Instant};

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

/// A client that takes nothing of what was sent for this long is dropped.
const STALL: Duration = Duration::from_secs(60);
/// So is one that takes this long to send the head of its next request. `axum::serve` would wait for ever.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
/// `timeout` signals a process and then its group.
const SAME_SIGNAL: Duration = Duration::from_millis(200);

pub(super) async fn serve(mut listener: TcpListener, router: Router) -> io::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut signalled = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    let (mut http, open) = (http1::Builder::new(), GracefulShutdown::new());
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
    eprintln!("listening on http://{}", listener.local_addr()?);
    loop {
        // axum's `accept` waits and tries again when descriptors run out.
        let (stream, _) = tokio::select! {
            accepted = Listener::accept(&mut listener) => accepted,
            () = signalled() => break,
        };
        // Both only tune a connection, which works without them.
        let _ = stream.set_nodelay(true);
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(STALL));
        let service = TowerToHyperService::new(router.clone());
        tokio::spawn(open.watch(http.serve_connection(TokioIo::new(stream), service)));
    }
    drop(listener);
    if open.count() > 0 {
        // A log that has been closed is no reason to drop them.
        let _ = io::Write::write_all(
            &mut io::stderr(),
            b"finishing the requests in hand; a second signal ends them\n",
        );
    }
    let second_signal = async {
        let first = Instant::now();
        signalled().await;
        if first.elapsed() < SAME_SIGNAL {
            signalled().await;
        }
    };
    tokio::select! { () = open.shutdown() => {}, () = second_signal => {} }
    Ok(())
}
