//! Serves the metrics and the heap profile, as of the last report.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

/// Each with its type.
const PATHS: [(&str, &str); 2] = [
    ("/metrics", "text/plain; version=0.0.4; charset=utf-8"),
    ("/debug/pprof/heap", "application/octet-stream"),
];

#[derive(Default)]
pub(super) struct Pages(Arc<Mutex<[Bytes; PATHS.len()]>>);

impl Pages {
    pub fn replace(&self, metrics: String, profile: Vec<u8>) {
        *self.0.lock().expect("nothing panics under the lock") = [metrics.into(), profile.into()];
    }

    /// Returns once it listens, and gives the address.
    pub fn serve(&self, address: SocketAddr) -> io::Result<SocketAddr> {
        let socket = TcpListener::bind(address)?;
        socket.set_nonblocking(true)?;
        let (address, runtime) =
            (socket.local_addr()?, tokio::runtime::Builder::new_current_thread().enable_all().build()?);
        let router = PATHS.into_iter().enumerate().fold(Router::new(), |router, (index, (path, kind))| {
            let pages = self.0.clone();
            router.route(
                path,
                get(async move || {
                    (
                        [(CONTENT_TYPE, kind)],
                        pages.lock().expect("nothing panics under the lock")[index].clone(),
                    )
                }),
            )
        });
        let serve = move || {
            runtime.block_on(async { axum::serve(tokio::net::TcpListener::from_std(socket)?, router).await })
        };
        std::thread::Builder::new().name("listener".into()).spawn(serve).map(|_| address)
    }
}
