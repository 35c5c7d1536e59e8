//! The command line of each program for a load, and the figures that its runs give.

use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use super::{Arguments, OURS, Result};

/// Sequences, prompt tokens and decode steps.
pub type Load = [usize; 3];

/// The load that times a start.
pub const START: Load = [1, 16, 1];

#[derive(Clone, Copy, PartialEq)]
pub enum Figure {
    Prefill,
    Decode,
    PeakRss,
    /// The whole run, in milliseconds.
    Time,
    /// The same for a run that follows another at once. A virtual machine may hand free memory back to its host, and
    /// is then slow to give it to a program.
    RepeatedTime,
}

impl Figure {
    pub fn is_cost(self) -> bool {
        matches!(self, Self::PeakRss | Self::Time | Self::RepeatedTime)
    }
}

/// One program with one setting on one load.
pub struct Entry {
    pub peer: &'static str,
    setting: &'static str,
    pub load: Load,
    command: Command,
    /// For each run, by [`Figure`].
    pub runs: Vec<[f64; 5]>,
}

impl Entry {
    pub fn run(&mut self) -> Result<()> {
        let [prefill, decode, rss, time] = self.figures()?;
        let [.., repeated_time] = if self.load == START { self.figures()? } else { [f64::NAN; 4] };
        self.runs.push([prefill, decode, rss, time, repeated_time]);
        Ok(())
    }

    /// llama.cpp prints from another thread, and now and then exits before that has.
    fn figures(&mut self) -> Result<[f64; 4]> {
        self.run_once().or_else(|_| self.run_once()).or_else(|_| self.run_once())
    }

    fn run_once(&mut self) -> Result<[f64; 4]> {
        // A child's peak RSS begins at its parent's, which this resets.
        std::fs::write("/proc/self/clear_refs", "5")?;
        let start = Instant::now();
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
        let milliseconds = 1e3 * start.elapsed().as_secs_f64();
        let errors = errors.join().map_err(|_| "the reader panicked")??;
        let [prefill, decode] = rates(&out)
            .or(rates(&errors))
            .ok_or_else(|| format!("no figures from {:?}:\n{errors}", self.command))?;
        let (Self { peer, setting, load, .. }, rss) = (&*self, usage.ru_maxrss as f64 / 1024.0);
        eprintln!("{peer:13}{setting:24}{load:?}: prefill {prefill:.1}, decode {decode:.1}, {rss:.0} MiB");
        Ok([prefill, decode, rss, milliseconds])
    }

    /// The lowest, the median and the highest.
    pub fn spread(&self, figure: Figure) -> [f64; 3] {
        let mut values: Vec<f64> = self.runs.iter().map(|run| run[figure as usize]).collect();
        values.sort_by(f64::total_cmp);
        [values[0], values[values.len() / 2], values[values.len() - 1]]
    }

    /// Higher is better.
    pub fn merit(&self, figure: Figure) -> f64 {
        if figure.is_cost() { self.spread(figure)[1].recip() } else { self.spread(figure)[1] }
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

pub fn entries(arguments: &Arguments, model: &Path, load @ [parallel, prompt, steps]: Load) -> Vec<Entry> {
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
    // With -pps it computes one prompt, and copies that to each sequence's own cache.
    let is_long = parallel > 1 && parallel * prompt > 4096;
    let llama_cpp = if is_long { ["-pps -fa on", "-pps -fa off"] } else { ["-fa on", "-fa off"] };
    for (peer, program, settings) in [
        ("llama.cpp", &arguments.llama_cpp, llama_cpp),
        ("ik_llama.cpp", &arguments.ik_llama_cpp, ["-rtr -fa on -ctk q8_0", "-rtr -fa on"]),
    ] {
        // Its sequences share one cache, so it takes minutes over many long prompts, and is far behind there.
        if peer == "ik_llama.cpp" && is_long {
            continue;
        }
        // Without flash attention, so long a prompt takes gigabytes and is far behind too.
        let settings = settings.into_iter().filter(|setting| prompt <= 4096 || !setting.contains("-fa off"));
        let options = |setting| format!("{setting} -c {context} -npp {prompt} -ntg {steps} -npl {parallel}");
        entries.extend(program.iter().flat_map(|program| {
            settings.clone().map(move |setting| entry(peer, setting, program, options(setting)))
        }));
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
