//! The engine beside its peers on the same files, in interleaved runs:
//! `cargo bench --bench peers -- --llama-cpp BENCH [--ik-llama-cpp BENCH] [--candle] [--large FILE]… [--shapes]`,
//! where each BENCH is that project's `llama-batched-bench`.

mod entry;
mod limits;
mod shapes;
mod table;

use std::error::Error;
use std::path::PathBuf;

use clap::Parser;
use entry::{Figure, START};
use plateau_engine::Isa;
use plateau_models::{DEFAULT_MODEL, Source};
use table::{Row, table};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const OURS: &str = "plateau";
#[derive(Parser)]
struct Arguments {
    #[arg(long)]
    llama_cpp: Option<PathBuf>,
    #[arg(long)]
    ik_llama_cpp: Option<PathBuf>,
    /// Also run stock candle, which has no batching, once on one sequence
    #[arg(long)]
    candle: bool,
    #[arg(long, default_value = DEFAULT_MODEL)]
    model: Source,
    /// A larger model, for rows with short prompts; may be repeated
    #[arg(long)]
    large: Vec<PathBuf>,
    /// Only the rows of the larger models
    #[arg(long)]
    only_large: bool,
    /// Only the shapes of popular models, or those whose names contain one of these
    #[arg(long, num_args = 0.., value_name = "NAME")]
    shapes: Option<Vec<String>>,
    /// With --shapes: the rows for a prompt of this many tokens, in place of the short ones
    #[arg(long, requires = "shapes", value_name = "TOKENS")]
    depth: Option<usize>,
    #[arg(long, default_value_t = 5)]
    most_runs: usize,
    /// Ours, to match peers that are built for fewer instructions
    #[arg(long, default_value_t = Isa::best())]
    kernels: Isa,
    #[arg(long, default_value_t = 10)]
    parallel: usize,
    #[arg(long, default_value_t = 2000)]
    prompt_len: usize,
    #[arg(long, default_value_t = 64)]
    gen_len: usize,
    #[arg(long, default_value_t = 2)]
    threads: usize,
    /// cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    if let Some(names) = &arguments.shapes {
        return time_shapes(&arguments, names);
    }
    let (model, Arguments { parallel, prompt_len, gen_len, .. }) = (arguments.model.fetch()?, &arguments);
    let [many, one, short] =
        [[*parallel, *prompt_len, *gen_len], [1, *prompt_len, *gen_len], [1, 16, 2 * gen_len]];
    let rows = [
        Row::new(format!("prefill, {parallel} × {prompt_len}"), Figure::Prefill, &[many, one]),
        Row::new(format!("decode, {parallel} at depth {prompt_len}"), Figure::Decode, &[many]),
        Row::new(format!("decode, 1 at depth {prompt_len}"), Figure::Decode, &[one]),
        Row::new("decode, 1, short prompt", Figure::Decode, &[short]),
        Row::new(
            format!("peak RSS in MiB, {parallel} × ({prompt_len} + {gen_len})"),
            Figure::PeakRss,
            &[many],
        ),
    ];
    if !arguments.only_large {
        let rows = Vec::from_iter(
            rows.into_iter().enumerate().filter(|(index, _)| *index != 1 || many != one).map(|(_, row)| row),
        );
        table(&arguments, &model, &rows)?;
    }
    let [long, batch] = [[1, 256, 16], [8, 8, 16]];
    let mut rows = vec![
        Row::new("prefill, 256", Figure::Prefill, &[long]),
        Row::new("decode, 8", Figure::Decode, &[batch]),
        Row::new("decode, 1", Figure::Decode, &[long]),
    ];
    rows.extend(start_rows());
    arguments.large.iter().try_for_each(|model| table(&arguments, model, &rows))
}

fn start_rows() -> [Row; 2] {
    [
        Row::new("milliseconds from start to exit, for 16 + 1 tokens", Figure::Time, &[START]),
        Row::new("the same, again at once", Figure::RepeatedTime, &[START]),
    ]
}

fn time_shapes(arguments: &Arguments, names: &[String]) -> Result<()> {
    let prompt = arguments.depth.unwrap_or(512);
    let one = [1, prompt, 32];
    let mut rows = vec![
        Row::new(format!("prefill, {prompt}"), Figure::Prefill, &[one]),
        Row::new(format!("decode, 1 at depth {prompt}"), Figure::Decode, &[one]),
    ];
    if arguments.depth.is_none() {
        rows.push(Row::new("decode, 8", Figure::Decode, &[[8, 8, 16]]));
        rows.extend(start_rows());
    }
    let is_wanted = |shape: &str| names.is_empty() || names.iter().any(|name| shape.contains(name));
    for blueprint in shapes::all().iter().filter(|blueprint| is_wanted(&blueprint.name)) {
        table(arguments, &shapes::file(blueprint)?, &rows)?;
    }
    Ok(())
}
