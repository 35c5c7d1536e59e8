//! The engine beside its peers on the same files, in interleaved runs:
//! `cargo bench --bench peers -- --llama-cpp BENCH [--ik-llama-cpp BENCH] [--candle] [--large FILE]…`,
//! where each BENCH is that project's `llama-batched-bench`.

use std::collections::BTreeSet;
use std::error::Error;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use clap::Parser;
use plateau_engine::Isa;
use plateau_models::{DEFAULT_MODEL, Source};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const OURS: &str = "plateau";
/// A setting further than this from the best of its peer is not run again.
const CONTENDER: f64 = 0.95;
/// Where our margin over the best peer is less than this, there are five runs instead of three.
const WIDE_MARGIN: f64 = 1.2;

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

/// Sequences, prompt tokens and decode steps.
type Load = [usize; 3];

#[derive(Clone, Copy, PartialEq)]
enum Figure {
    Prefill,
    Decode,
    PeakRss,
}

/// One program with one setting on one load.
struct Entry {
    peer: &'static str,
    setting: &'static str,
    load: Load,
    command: Command,
    /// For each run, by [`Figure`].
    runs: Vec<[f64; 3]>,
}

impl Entry {
    fn run(&mut self) -> Result<()> {
        let mut child = self.command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (mut out, mut errors) =
            (child.stdout.take().ok_or("no pipe")?, child.stderr.take().ok_or("no pipe")?);
        let errors = std::thread::spawn(move || {
            let mut bytes = Vec::new();
            errors.read_to_end(&mut bytes).map(|_| String::from_utf8_lossy(&bytes).into_owned())
        });
        let out = std::io::read_to_string(&mut out)?;
        // SAFETY: `rusage` is plain integers, and the process is our child.
        let usage = unsafe {
            let mut usage = std::mem::zeroed::<libc::rusage>();
            libc::wait4(child.id() as i32, &mut 0, 0, &mut usage);
            usage
        };
        let errors = errors.join().map_err(|_| "the reader panicked")??;
        let [prefill, decode] = rates(&out)
            .or(rates(&errors))
            .ok_or_else(|| format!("no figures from {:?}:\n{errors}", self.command))?;
        let (Self { peer, setting, load, .. }, rss) = (&*self, usage.ru_maxrss as f64 / 1024.0);
        eprintln!("{peer:13}{setting:24}{load:?}: prefill {prefill:.1}, decode {decode:.1}, {rss:.0} MiB");
        self.runs.push([prefill, decode, rss]);
        Ok(())
    }

    /// The lowest, the median and the highest.
    fn spread(&self, figure: Figure) -> [f64; 3] {
        let mut values: Vec<f64> = self.runs.iter().map(|run| run[figure as usize]).collect();
        values.sort_by(f64::total_cmp);
        [values[0], values[values.len() / 2], values[values.len() - 1]]
    }

    /// Higher is better.
    fn merit(&self, figure: Figure) -> f64 {
        if figure == Figure::PeakRss { self.spread(figure)[1].recip() } else { self.spread(figure)[1] }
    }
}

/// From our JSON, or from the last row of `llama-batched-bench`'s table.
fn rates(output: &str) -> Option<[f64; 2]> {
    if let Ok(json) = serde_json::from_str::<serde_json::Value>(output) {
        let figures = json.get("throughput").unwrap_or(&json);
        return Some([figures["prefill_tokens_per_s"].as_f64()?, figures["decode_tokens_per_s"].as_f64()?]);
    }
    let cells: Vec<&str> =
        output.lines().rfind(|line| line.starts_with('|'))?.split('|').map(str::trim).collect();
    Some([cells.get(6)?.parse().ok()?, cells.get(8)?.parse().ok()?])
}

fn entries(arguments: &Arguments, model: &Path, load @ [parallel, prompt, steps]: Load) -> Vec<Entry> {
    let entry = |peer, setting, program: &Path, options: String| {
        let absolute = |path: &Path| std::path::absolute(path).expect("a path is not empty");
        let mut command = Command::new(absolute(program));
        // ik_llama.cpp writes a log wherever it runs.
        command.current_dir(env!("CARGO_TARGET_TMPDIR"));
        command
            .args(options.split(' '))
            .args(["-t", &arguments.threads.to_string(), "-m"])
            .arg(absolute(model));
        Entry { peer, setting, load, command, runs: Vec::new() }
    };
    let sizes = format!("--parallel {parallel} --prompt-len {prompt} --gen-len {steps} --json -");
    let mut entries = vec![entry(
        OURS,
        "",
        env!("CARGO_BIN_EXE_plateau").as_ref(),
        format!("bench {sizes} --kernels {}", arguments.kernels),
    )];
    let context = (parallel * (prompt + steps)).next_multiple_of(256);
    for (peer, program, settings) in [
        // It computes one prompt, and copies that to each sequence's own cache.
        ("llama.cpp", &arguments.llama_cpp, ["-pps -fa on", "-pps -fa off"]),
        ("ik_llama.cpp", &arguments.ik_llama_cpp, ["-rtr -fa on -ctk q8_0", "-rtr -fa on"]),
    ] {
        // Its sequences share one cache, so it takes minutes over many long prompts, and is far behind there.
        if peer == "ik_llama.cpp" && parallel > 1 && parallel * prompt > 4096 {
            continue;
        }
        let options = |setting| format!("{setting} -c {context} -npp {prompt} -ntg {steps} -npl {parallel}");
        entries.extend(
            program
                .iter()
                .flat_map(|program| settings.map(|setting| entry(peer, setting, program, options(setting)))),
        );
    }
    if arguments.candle && parallel == 1 {
        entries.push(entry(
            "candle",
            "",
            env!("CARGO_BIN_EXE_harness").as_ref(),
            format!("--backend candle --workload steady --rounds 1 {sizes}"),
        ));
    }
    entries
}

/// A line of the table. A peer's prefill may come from one sequence at a time, if that suits it better.
struct Row {
    title: String,
    figure: Figure,
    loads: Vec<Load>,
}

impl Row {
    fn has(&self, entry: &Entry) -> bool {
        if entry.peer == OURS { entry.load == self.loads[0] } else { self.loads.contains(&entry.load) }
    }

    fn best<'a>(&self, entries: &'a [Entry], wanted: impl Fn(&str) -> bool) -> Option<&'a Entry> {
        entries
            .iter()
            .filter(|entry| self.has(entry) && wanted(entry.peer))
            .max_by(|a, b| a.merit(self.figure).total_cmp(&b.merit(self.figure)))
    }

    /// Ours over the best peer's, where more is better.
    fn margin(&self, entries: &[Entry]) -> Option<f64> {
        Some(
            self.best(entries, |peer| peer == OURS)?.merit(self.figure)
                / self.best(entries, |peer| peer != OURS)?.merit(self.figure),
        )
    }

    /// Prefill is judged against each peer, and decode against the better one. Memory needs no repeats.
    fn runs_wanted(&self, entry: &Entry, entries: &[Entry]) -> usize {
        let rivals = |peer: &str| {
            peer == entry.peer || self.figure != Figure::Prefill && entry.peer != OURS && peer != OURS
        };
        match self.best(entries, rivals).filter(|_| self.figure != Figure::PeakRss) {
            Some(best)
                if self.has(entry)
                    && entry.peer != "candle"
                    && entry.merit(self.figure) >= CONTENDER * best.merit(self.figure) =>
            {
                let is_close = self.margin(entries).is_some_and(|margin| margin < WIDE_MARGIN);
                if is_close { 5 } else { 3 }
            }
            _ => 1,
        }
    }
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let (model, Arguments { parallel, prompt_len, gen_len, .. }) = (arguments.model.fetch()?, &arguments);
    let [many, one, short] =
        [[*parallel, *prompt_len, *gen_len], [1, *prompt_len, *gen_len], [1, 16, 2 * gen_len]];
    let row = |title: String, figure, loads: &[Load]| Row { title, figure, loads: loads.into() };
    let rows = [
        row(format!("prefill, {parallel} × {prompt_len}"), Figure::Prefill, &[many, one]),
        row(format!("decode, {parallel} at depth {prompt_len}"), Figure::Decode, &[many]),
        row(format!("decode, 1 at depth {prompt_len}"), Figure::Decode, &[one]),
        row("decode, 1, short prompt".into(), Figure::Decode, &[short]),
        row(format!("peak RSS in MiB, {parallel} × ({prompt_len} + {gen_len})"), Figure::PeakRss, &[many]),
    ];
    if !arguments.only_large {
        let rows = Vec::from_iter(
            rows.into_iter().enumerate().filter(|(index, _)| *index != 1 || many != one).map(|(_, row)| row),
        );
        table(&arguments, &model, &rows)?;
    }
    let [long, batch] = [[1, 256, 16], [8, 8, 16]];
    let rows = [
        row("prefill, 256".into(), Figure::Prefill, &[long]),
        row("decode, 8".into(), Figure::Decode, &[batch]),
        row("decode, 1".into(), Figure::Decode, &[long]),
    ];
    arguments.large.iter().try_for_each(|model| table(&arguments, model, &rows))
}

fn table(arguments: &Arguments, model: &Path, rows: &[Row]) -> Result<()> {
    let loads = BTreeSet::from_iter(rows.iter().flat_map(|row| row.loads.iter().copied()));
    let mut entries: Vec<Entry> =
        loads.into_iter().flat_map(|load| entries(arguments, model, load)).collect();
    entries.iter_mut().try_for_each(Entry::run)?;
    for _ in 1..5 {
        for index in 0..entries.len() {
            if rows.iter().any(|row| entries[index].runs.len() < row.runs_wanted(&entries[index], &entries)) {
                entries[index].run()?;
            }
        }
    }

    let peers: Vec<&str> = entries.iter().map(|entry| entry.peer).fold(Vec::new(), |mut peers, peer| {
        peers.extend((!peers.contains(&peer)).then_some(peer));
        peers
    });
    println!(
        "\n{}\n\n| tokens/s: median (range, runs) | {} | ratio to the better peer |\n|---|{}--:|",
        model.file_name().unwrap_or_default().display(),
        peers.join(" | "),
        "--:|".repeat(peers.len())
    );
    for row in rows {
        let cell = |peer: &&str| {
            let Some(entry) = row.best(&entries, |other| other == *peer) else { return String::new() };
            let ([low, median, high], digits) =
                (entry.spread(row.figure), usize::from(entry.spread(row.figure)[1] < 50.0));
            format!("{median:.digits$} ({low:.digits$}–{high:.digits$}, {})", entry.runs.len())
        };
        let ratio = row
            .margin(&entries)
            .map(|margin| if row.figure == Figure::PeakRss { margin.recip() } else { margin });
        println!(
            "| {} | {} | {} |",
            row.title,
            peers.iter().map(cell).collect::<Vec<_>>().join(" | "),
            ratio.map_or(String::new(), |ratio| format!("{ratio:.2}×"))
        );
    }
    Ok(())
}
