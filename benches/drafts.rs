//! Decoding with speculation and without, on real text, in interleaved runs:
//! `cargo bench --bench drafts -- --model MODEL [--draft-model MODEL]`.

use std::time::{Duration, Instant};

use clap::Parser;
use plateau_engine::{Engine, Options, Request};
use plateau_models::{Message, Model, Source, TokenId};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const PROGRAM: &str = r#"Rename the variable `res` to `totals` in this program. Give the whole program and change nothing else.

```python
def summarise(orders, rates):
    res = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"] * rates[order["currency"]]
        if order["customer"] not in res:
            res[order["customer"]] = 0.0
        res[order["customer"]] += amount
    ranked = sorted(res.items(), key=lambda item: item[1], reverse=True)
    for position, (customer, amount) in enumerate(ranked, start=1):
        print(f"{position}. {customer}: {amount:.2f}")
    return ranked
```"#;
const TEXT: &str = "Correct the spelling in this text. Give the whole text and change nothing else.

The ferry leaves the harbour at seven every morning, unless the wind is too strong for the crosing. Passengers who \
bring a bicycle should arrive twenty minutes early, because the lower deck is loaded first. Tickets can be bougth at \
the kiosk beside the lighthouse, which also sells coffee and maps of the island. In winter the last boat returns at \
four, and visitors who miss it will have to spend the nigth at the only inn in the village.";
const TOPICS: [&str; 10] = [
    "a lighthouse keeper",
    "learning to swim",
    "a city at night",
    "an old friendship",
    "the first snow",
    "a long train journey",
    "baking bread",
    "a lost dog",
    "moving house",
    "a summer storm",
];

#[derive(Parser)]
struct Arguments {
    #[arg(long, default_value = "hf:HuggingFaceTB/SmolLM2-1.7B-Instruct")]
    model: Source,
    #[arg(long)]
    draft_model: Option<Source>,
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

struct Run {
    tokens_per_second: f64,
    /// Guesses that were tried, and kept.
    guesses: [usize; 2],
    answers: Vec<Vec<TokenId>>,
}

fn run(engine: &mut Engine, prompts: &[Vec<TokenId>], limit: usize) -> Result<Run> {
    let ids = prompts
        .iter()
        .map(|prompt| engine.submit(Request::new(prompt.clone(), limit)))
        .collect::<std::result::Result<Vec<_>, _>>()?;
    let (mut answers, mut guesses, mut tokens, mut time) =
        (vec![Vec::new(); ids.len()], [0; 2], 0, Duration::ZERO);
    while !engine.is_idle() {
        let (start, step) = (Instant::now(), engine.step());
        if step.prefill_tokens == 0 {
            (tokens, time) = (tokens + step.decode_tokens, time + start.elapsed());
        }
        guesses = [guesses[0] + step.drafted_tokens, guesses[1] + step.accepted_tokens];
        step.events().for_each(|event| answers[(event.request.0 - ids[0].0) as usize].push(event.token));
    }
    Ok(Run { tokens_per_second: tokens as f64 / time.as_secs_f64(), guesses, answers })
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let open = |source: &Source| Model::open(&source.fetch()?);
    let (model, draft) = (open(&arguments.model)?, arguments.draft_model.as_ref().map(open).transpose()?);
    let options = Options { prefill_first: true, ..Options::default() }.sized_for(TOPICS.len(), 256);
    let mut engines = vec![
        Engine::new(&model, &Options { draft_max: 0, ..options.clone() })?,
        Engine::new(&model, &options)?,
    ];
    engines.extend(draft.map(|draft| Engine::with_draft(&model, Some(&draft), &options)).transpose()?);

    let template = model.chat_template().ok_or("the model has no chat template")?;
    let stories = TOPICS.map(|topic| format!("Write a story about {topic}."));
    println!("| tokens/s (ratio; guesses kept) | without | repeats | draft model |\n|---|--:|--:|--:|");
    for (title, texts, limit) in [
        ("rename in a program", &[PROGRAM.into()][..], 200),
        ("correct a text", &[TEXT.into()], 200),
        ("a story", &stories[..1], 128),
        ("10 stories", &stories, 64),
    ] {
        let encode = |text: &String| template.encode(&[Message::new("user", text)], model.tokenizer());
        let prompts = texts.iter().map(encode).collect::<std::result::Result<Vec<_>, _>>()?;
        let mut runs = Vec::from_iter(engines.iter().map(|_| Vec::new()));
        for _ in 0..arguments.runs {
            for (engine, runs) in engines.iter_mut().zip(&mut runs) {
                runs.push(run(engine, &prompts, limit)?);
            }
        }
        runs.iter_mut()
            .for_each(|runs| runs.sort_by(|a, b| a.tokens_per_second.total_cmp(&b.tokens_per_second)));
        let plain = &runs[0][arguments.runs / 2];
        print!("| {title} | {:.1} |", plain.tokens_per_second);
        for Run { tokens_per_second: speed, guesses: [tried, kept], answers } in
            runs[1..].iter().map(|runs| &runs[arguments.runs / 2])
        {
            assert_eq!(*answers, plain.answers, "speculation changed an answer");
            print!(" {speed:.1} ({:.2}×; {kept} of {tried}) |", speed / plain.tokens_per_second);
        }
        println!();
    }
    Ok(())
}
