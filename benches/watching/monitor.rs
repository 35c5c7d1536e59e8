//! What `harness monitor` costs the search service and a loop that does little but allocate, beside each alone.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use crate::{HARNESS, cpu_seconds, medians, run};

const REQUESTS: usize = 500;
const ROUNDS: usize = 25;

struct Service {
    process: Child,
    port: String,
}

/// Of one round: CPU milliseconds for a request, then the 99th percentile of latency and the longest, in milliseconds.
type Figures = [f64; 3];

/// `visit` gets the folder in /proc of each thread of a process and of its descendants.
fn for_each_thread(pid: &str, visit: &mut dyn FnMut(&Path)) {
    for thread in
        fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten().map(|entry| entry.path())
    {
        visit(&thread);
        let children = fs::read_to_string(thread.join("children")).unwrap_or_default();
        children.split_whitespace().for_each(|child| for_each_thread(child, visit));
    }
}

impl Service {
    fn start(command: &mut Command, cases: &Path, bug: &str) -> Self {
        let port = TcpListener::bind("127.0.0.1:0")
            .and_then(|socket| socket.local_addr())
            .expect("a free port")
            .port()
            .to_string();
        command.args(["search_service:app", "--no-access-log", "--port", &port]).current_dir(cases);
        let process = command
            .env("BUG", bug)
            .env("PYTHONDONTWRITEBYTECODE", "1")
            .stderr(Stdio::null())
            .spawn()
            .expect("it starts");
        while TcpStream::connect(format!("127.0.0.1:{port}")).is_err() {
            thread::sleep(Duration::from_millis(50));
        }
        Self { process, port }
    }

    /// The CPU seconds of all its threads, the monitor's included, and whether a look is under way.
    fn state(&self) -> (f64, bool) {
        let (mut seconds, mut is_looking) = (0.0, false);
        for_each_thread(&self.process.id().to_string(), &mut |thread| {
            let read = |name| fs::read_to_string(thread.join(name)).unwrap_or_default();
            seconds +=
                read("schedstat").split(' ').next().and_then(|time| time.parse::<f64>().ok()).unwrap_or(0.0)
                    / 1e9;
            is_looking |= read("comm") == "look\n";
        });
        (seconds, is_looking)
    }

    fn round(&self, cases: &Path) -> Figures {
        let before = self.state().0;
        let printed = run(Command::new("python3")
            .arg(cases.join("search_load.py"))
            .args([&self.port, &REQUESTS.to_string()]))
        .stdout;
        let printed = String::from_utf8_lossy(&printed);
        let figure = |name| {
            printed
                .split(' ')
                .skip_while(|word| *word != name)
                .nth(1)
                .and_then(|figure| figure.parse().ok())
                .expect("it prints that")
        };
        [1e3 * (self.state().0 - before) / REQUESTS as f64, figure("p99"), figure("max")]
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // SAFETY: the process is a child that has not been waited for.
        unsafe { libc::kill(self.process.id() as i32, libc::SIGTERM) };
        self.process.wait().expect("it ends");
    }
}

fn print_row(name: &str, rounds: &[Figures]) {
    let sorted = |index: usize| {
        let mut figures = Vec::from_iter(rounds.iter().map(|round| round[index]));
        figures.sort_by(f64::total_cmp);
        figures
    };
    println!(
        "| {name} | {:.2} | {:.0} | {:.0} |",
        sorted(0)[rounds.len() / 2],
        sorted(1)[rounds.len() / 2],
        sorted(2)[rounds.len() - 1]
    );
}

pub fn compare(tools: &Path, cases: &Path, folder: &Path) {
    let monitor = |interval: &str, program: &str| {
        let mut command = Command::new(HARNESS);
        command
            .args(["monitor", "--interval", interval, "--dir"])
            .arg(folder.join("reports"))
            .arg("--")
            .arg(tools.join(program));
        command
    };
    println!("\n| Search service | CPU for a request, ms | p99, ms | Longest, ms |\n|---|--:|--:|--:|");
    // Two copies of the service differ by more than the monitor costs, so one serves throughout, and the monitor is stopped for every
    // other round. It then does all its work in the rounds that count against it.
    let service = Service::start(&mut monitor("1m", "search/bin/uvicorn"), cases, "");
    let children =
        fs::read_to_string(format!("/proc/{0}/task/{0}/children", service.process.id())).expect("it runs");
    let round_after = |signal| {
        // SAFETY: the process is the monitor, which lasts as long as the service.
        unsafe { libc::kill(children.trim().parse().expect("it has one child"), signal) };
        service.round(cases)
    };
    let rounds =
        Vec::from_iter((0..=ROUNDS).map(|_| [libc::SIGSTOP, libc::SIGCONT].map(round_after)).skip(1));
    for (index, name) in ["Alone", "`monitor`"].into_iter().enumerate() {
        print_row(name, &Vec::from_iter(rounds.iter().map(|round| round[index])));
    }
    drop(service);

    let (leaking, mut during) =
        (Service::start(&mut monitor("15s", "search/bin/uvicorn"), cases, "slow"), Vec::new());
    while during.is_empty() || leaking.state().1 {
        let (was_looking, figures) = (leaking.state().1, leaking.round(cases));
        during.extend((was_looking || leaking.state().1).then_some(figures));
    }
    // The look's thread takes its time with it when it ends, so the last round counts only for latency.
    let last = during.len() - 1;
    during[last][0] = during[0][0];
    print_row("`monitor`, during a look", &during);
    drop(leaking);

    let seconds = |command: &mut Command| cpu_seconds(command.arg(cases.join("json_loop.py")));
    let [alone, monitored] = medians(|| {
        [
            seconds(&mut Command::new(tools.join("torch/bin/python"))),
            seconds(&mut monitor("1m", "torch/bin/python")),
        ]
    });
    println!("\njson_loop.py takes {alone:.2} CPU seconds alone, and {monitored:.2} under `monitor`");
}
