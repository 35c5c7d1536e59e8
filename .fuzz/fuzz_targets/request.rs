//! Any body, at every endpoint.
#![no_main]

mod server;

use plateau_server::budget::Budget;
use plateau_server::dialects::{ENDPOINTS, tokens};
use plateau_server::query::Fields;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    ENDPOINTS.into_iter().for_each(|(_, read)| server::serve(read, body));
    for (_, handler) in tokens::ENDPOINTS {
        let lease = Budget::new(96 << 20).lease();
        drop(
            Fields::parse(body, &lease).and_then(|fields| handler(&fields, &server::LOADED.0, lease.clone())),
        );
    }
});
