//! Any text as a GBNF grammar.
#![no_main]

mod server;

use plateau_server::dialects::llama;

libfuzzer_sys::fuzz_target!(|grammar: &str| {
    server::serve(llama::read, serde_json::json!({"prompt": "a", "grammar": grammar}).to_string().as_bytes());
});
