//! Hunts an engine that the harness has never seen: `cargo run --release --example own_engine`.
//! This one forgets a request's text when the request is cancelled.

use std::collections::BTreeMap;

use plateau_harness::{Error, Hunt, Progress, Request, Subject, Workload};

plateau_harness::install!();

#[derive(Default)]
struct Engine {
    tokens_left: BTreeMap<u64, usize>,
    texts: BTreeMap<u64, Vec<u32>>,
}

impl Subject for Engine {
    fn submit(&mut self, request: &Request) -> Result<(), Error> {
        self.texts.insert(request.id, request.prompt.to_vec());
        self.tokens_left.insert(request.id, request.gen_len);
        Ok(())
    }

    fn step(&mut self, progress: &mut Progress) -> Result<(), Error> {
        self.tokens_left.keys().for_each(|id| progress.generated(*id));
        self.tokens_left.values_mut().for_each(|left| *left -= 1);
        for (id, _) in self.tokens_left.extract_if(.., |_, left| *left == 0) {
            self.texts.remove(&id);
            progress.finished(id);
        }
        Ok(())
    }

    fn cancel(&mut self, id: u64) {
        self.tokens_left.remove(&id);
    }
}

fn main() -> Result<std::process::ExitCode, Error> {
    let (vocabulary, context) = (32_000, 4096);
    let report = Hunt::new(Workload::new(vocabulary, context)).run(|_| Ok(Engine::default()))?;
    print!("{}", report.to_text());
    Ok(report.exit_code().into())
}
