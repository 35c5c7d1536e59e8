//! A FastAPI service under one client that sends a request as soon as the last is answered.

use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crate::{HARNESS, run};

const REQUESTS: usize = 4000;
const ROUNDS: usize = 8;

/// One round. Each request's seconds are added to `log`.
pub fn load(port: &str, log: &Path) {
    let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    let request = |_| {
        let (start, post) = (Instant::now(), agent.post(format!("http://127.0.0.1:{port}/predict")));
        let mut reply = post.content_type("application/json").send(r#"{"text": "a"}"#).expect("it answers");
        reply.body_mut().read_to_vec().expect("the answer is whole");
        format!("{}\n", start.elapsed().as_secs_f64())
    };
    let lines = String::from_iter((0..REQUESTS).map(request));
    fs::File::options()
        .create(true)
        .append(true)
        .open(log)
        .and_then(|mut log| log.write_all(lines.as_bytes()))
        .expect("the log is writable");
}

fn print_row(name: &str, log: &Path) {
    let text =
        fs::read_to_string(log).and_then(|text| fs::remove_file(log).map(|()| text)).expect("there is a log");
    let mut seconds = Vec::from_iter(text.lines().map(|line| line.parse::<f64>().expect("a number")));
    seconds.sort_by(f64::total_cmp);
    let (rate, [p99, longest]) = (
        seconds.len() as f64 / seconds.iter().sum::<f64>(),
        [seconds.len() * 99 / 100, seconds.len() - 1].map(|rank| 1e3 * seconds[rank]),
    );
    println!("| {name} | {rate:.0} | {p99:.2} | {longest:.0} |");
}

pub fn compare(uvicorn: &Path, cases: &Path, folder: &Path) {
    let port =
        TcpListener::bind("127.0.0.1:0").and_then(|socket| socket.local_addr()).expect("a free port").port();
    let (address, port, log) = (format!("127.0.0.1:{port}"), port.to_string(), folder.join("latencies"));
    let serving = |command: &mut Command| {
        command.args(["service:app", "--no-access-log", "--port", &port]).current_dir(cases);
        command
            .env("FIXED", "1")
            .env("OPENBLAS_NUM_THREADS", "1")
            .env("PYTHONDONTWRITEBYTECODE", "1")
            .stderr(Stdio::null());
    };
    println!("\n| Service | Requests/s | p99, ms | Longest, ms |\n|---|--:|--:|--:|");

    let mut command = Command::new(uvicorn);
    serving(&mut command);
    let mut server = command.spawn().expect("uvicorn starts");
    while TcpStream::connect(&address).is_err() {
        thread::sleep(Duration::from_millis(50));
    }
    (0..ROUNDS).for_each(|_| load(&port, &log));
    print_row("Alone", &log);
    let pid = server.id().to_string();
    let visit = thread::spawn(move || {
        run(Command::new(HARNESS).args(["watch", "--attach", "--duration", "20s", "--pid", &pid]))
    });
    while !visit.is_finished() {
        load(&port, &log);
    }
    visit.join().expect("the harness attaches");
    print_row("`--attach`", &log);
    server.kill().and_then(|()| server.wait()).expect("uvicorn ends");

    let own = std::env::current_exe().expect("this program has a path");
    let mut command = Command::new(HARNESS);
    command.args(["watch", "--url", &address, "--load", r#""$LOAD" load "$PORT" "$LOG""#, "--"]).arg(uvicorn);
    serving(command.env("LOAD", own).env("PORT", &port).env("LOG", &log));
    run(&mut command);
    print_row("`--load`", &log);
}
