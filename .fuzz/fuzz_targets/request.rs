//! A request body is refused, or gives requests that the engine accepts.
#![no_main]

use std::sync::{LazyLock, Mutex};

use plateau_engine::server::query::{Context, Endpoint, Query};
use plateau_engine::{Engine, Options};
use plateau_models::{Model, synthetic};

static LOADED: LazyLock<(Model, Mutex<Engine>)> = LazyLock::new(|| {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    synthetic::write(&synthetic::blueprint("tiny").unwrap(), &mut file).unwrap();
    let model = Model::open(file.path()).unwrap();
    let engine =
        Engine::new(&model, &Options { threads: 1, pool_tokens: 256, ..Options::default() }).unwrap();
    (model, Mutex::new(engine))
});

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let (model, mut engine) = (&LOADED.0, LOADED.1.lock().unwrap());
    let context = Context {
        tokenizer: model.tokenizer(),
        template: model.chat_template().unwrap(),
        limit: engine.max_request_tokens(),
        trained: engine.context(),
    };
    for endpoint in [Endpoint::Completion, Endpoint::Chat] {
        for request in
            Query::parse(endpoint, body, &context).into_iter().flat_map(|query| query.requests).take(2)
        {
            let id = engine.submit(request).unwrap();
            engine.step();
            engine.cancel(id);
        }
    }
});
