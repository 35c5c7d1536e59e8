//! A request's way through the server, without the network.

use std::sync::{Arc, LazyLock, Mutex};

use plateau_engine::{Engine, Finish, Options, Pooling};
use plateau_models::{Model, synthetic};
use plateau_server::answer::{Answer, End, Output, TokenEvent, Update};
use plateau_server::budget::Budget;
use plateau_server::dialects::Reading;
use plateau_server::query::Fields;
use plateau_server::{Heap, Loaded, Setup};

pub static LOADED: LazyLock<(Arc<Setup>, Mutex<Engine>)> = LazyLock::new(|| {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    synthetic::write(&synthetic::blueprint("tiny").unwrap(), &mut file).unwrap();
    let model = Model::open(file.path()).unwrap();
    let engine =
        Engine::new(&model, &Options { threads: 1, pool_tokens: 1024, ..Options::default() }).unwrap();
    let (template, (name, file_name, defaults)) =
        (model.chat_template().unwrap().clone(), Default::default());
    let loaded = Loaded {
        engine,
        name,
        file_name,
        template,
        pooling: Ok(Pooling::Mean),
        reranker: Err(String::new()),
        defaults,
    };
    let (setup, engine) = Setup::new(loaded, Heap::OPAQUE);
    (Arc::new(setup), Mutex::new(engine))
});

/// The body is refused, or gives a request that the engine accepts and whose first token can be written as a reply.
/// Either way, everything that it took of the budget comes back.
pub fn serve(read: Reading, body: &[u8]) {
    let budget = Budget::new(96 << 20);
    let (setup, mut engine) = (&LOADED.0, LOADED.1.lock().unwrap());
    let mut attempt = || {
        let lease = budget.lease();
        let (draft, dialect) = read(&Fields::parse(body, &lease).ok()?, setup).ok()?;
        let (mut query, grammar) = draft.finish("", setup).ok()?;
        if let Some(source) = grammar {
            query.constrain(&setup.grammars.compile(&source, &lease).ok()?, setup);
        }
        let (id, mut answer) = (engine.submit(query.request(0)).unwrap(), None);
        let first = engine
            .step()
            .events()
            .find(|event| event.generated)
            .map(|event| (event.token, event.text.into()));
        engine.cancel(id);
        let answer =
            answer.insert(Answer::new(String::new(), Arc::new(query), setup.clone(), lease.clone()).ok()?);
        let ((token, text), end) = (first?, Some(End { finish: Finish::Length, stop_index: None }));
        let token_event = TokenEvent::Generated { token, text, logprobs: None, end };
        let (update, mut out) = (
            Update { choice: 0, token_event, cached_tokens: 0, times: Default::default() },
            Output::new(lease.clone()),
        );
        lease.spend(update.bytes()).ok()?;
        answer.add(update).ok()?.into_iter().for_each(|event| dialect.stream(answer, 0, event, &mut out));
        Output::whole(lease, dialect.whole(answer)).ok()
    };
    drop(attempt());
    assert_eq!(budget.held(), 0);
}
