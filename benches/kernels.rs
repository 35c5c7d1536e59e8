//! Each kind of operation as a share of this machine's measured limits, on every instruction set it has:
//! `cargo bench --bench kernels [-- MODEL]`.

use plateau_engine::{Benchmark, Isa, Options, Peaks};
use plateau_models::{Model, Source};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let path = model.as_deref().unwrap_or("synthetic:smollm2-135m").parse::<Source>()?.fetch()?;
    for isa in Isa::available() {
        let options = Options { isa, profile: true, ..Options::default() };
        let peaks = Peaks::measure(isa, options.threads)?;
        let prompt_len = if isa == Isa::Portable { 64 } else { 1000 };
        let run = |parallel| {
            Ok::<_, Box<dyn std::error::Error>>(Benchmark { parallel, prompt_len, gen_len: 32 }.run(
                Model::open(&path)?,
                options.clone(),
                |_| {},
            )?)
        };
        let ([prefill, batched], [_, single]) = (run(6)?, run(1)?);
        println!("{isa} on {} threads, at depth {prompt_len}; limits: {peaks}\n", options.threads);
        for (title, profile) in [("prefill", prefill), ("decode × 6", batched), ("decode × 1", single)] {
            println!("{}", profile.table(title, &peaks));
        }
    }
    Ok(())
}
