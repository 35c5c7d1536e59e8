//! `plateau run`.

use std::fs::File;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Folder, Run, TINY, plateau, tiny};

fn run(options: &str) -> Command {
    plateau(&format!("run {TINY} {options}"))
}

#[test]
fn a_seed_fixes_what_run_samples() {
    let answer = |seed: u32| run(&format!("--prompt hello -n 20 --temperature 1 --seed {seed}")).exits(0);
    assert_eq!(answer(1), answer(1));
    assert_ne!(answer(1), answer(2));
}

#[test]
fn what_is_piped_in_follows_the_prompt() {
    let folder = Folder::new();
    let piped = run("-n 20 -p Summarise").stdin(File::open(folder.write("text", "a b c")).unwrap()).exits(0);
    assert_eq!(piped, run("-n 20 -p").arg("Summarise\n\na b c").exits(0));
    assert_ne!(piped, run("-n 20 -p Summarise").exits(0));
}

#[test]
fn an_answer_fits_a_schema_that_is_given_as_json_or_as_a_file() {
    let (folder, schema) = (
        Folder::new(),
        json!({"properties": {"n": {"const": 7}}, "required": ["n"], "type": "object"}).to_string(),
    );
    for given in [schema.clone().into(), folder.write("schema.json", format!("\u{FEFF}{schema}\r\n"))] {
        assert_eq!(run("-p hello --json-schema").arg(given).json(0), json!({"n": 7}));
    }
    run("-p hello --json-schema {").is_refused("--json-schema is not JSON");
}

const PROMPTS: &str = "\u{FEFF}\"a\"\r\n\r\n{\"id\": 7, \"prompt\": \"b c\"}\r\n{\"messages\": [{\"role\": \"user\", \"content\": \"d\"}]}";

#[test]
fn a_batch_gives_each_prompt_the_answer_that_it_gets_alone() {
    let lines = run("-n 30 --batch").arg(Folder::new().write("prompts", PROMPTS)).exits(0);
    let answers = Vec::from_iter(lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let texts =
        Vec::from_iter(answers.iter().map(|answer| format!("{}\n", answer["text"].as_str().unwrap())));
    assert_eq!(texts, ["a", "b c", "d"].map(|prompt| run("-n 30 -p").arg(prompt).exits(0)));
    assert_eq!(answers[1]["input"]["id"], 7);
}

#[test]
fn a_batch_resumes_from_a_file_that_was_cut_anywhere_and_overwrites_no_other() {
    let folder = Folder::new();
    let prompts = folder.write("prompts", PROMPTS);
    let batch = |out: &str| {
        let mut command = run("-n 9 --temperature 1 --seed 1 --batch");
        command.arg(&prompts).arg("--out").arg(folder.path(out));
        command
    };
    batch("whole").exits(0);
    let whole = folder.read("whole");
    for length in (0..whole.len()).step_by(23).chain([whole.len() - 1, whole.len()]) {
        folder.write("cut", &whole.as_bytes()[..length]);
        batch("cut").exits(0);
        assert_eq!(folder.read("cut"), whole);
    }
    batch("prompts").is_refused("is not the answer to that prompt");
    assert_eq!(folder.read("prompts"), PROMPTS);
    run("--batch").arg(folder.write("bad", "\"a\"\nb")).is_refused("line 2");
    run("-c 64 --batch")
        .arg(folder.write("long", format!("\"a\"\n\"{}\"", "7".repeat(99))))
        .is_refused("line 2: the prompt has");
}

#[test]
fn a_conversation_can_be_cleared_and_left() {
    const ON_A_TERMINAL: &str = "
import os, pty, sys
pid, terminal = pty.fork()
if pid == 0:
    os.dup2(os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT), 1)
    os.execv(sys.argv[2], sys.argv[2:])
for line in ['a', 'a', '/clear', 'a', '/exit']:
    seen = b''
    while not seen.endswith(b'> '):
        seen += os.read(terminal, 1)
    os.write(terminal, line.encode() + b'\\r')
    while os.read(terminal, 1) != b'\\n':
        pass
sys.exit(os.waitpid(pid, 0)[1] != 0)
";
    let (folder, plateau) = (Folder::new(), run(""));
    let mut command = Command::new("python3");
    command.args(["-c", ON_A_TERMINAL]).arg(folder.path("answers")).arg(plateau.get_program());
    command.args(["run", "-n", "12", "-m"]).arg(folder.model(&tiny())).env("TERM", "xterm").exits(0);
    let (answers, first) = (folder.read("answers"), run("-n 12 -p a").exits(0));
    let second = answers.strip_prefix(&first).and_then(|rest| rest.strip_suffix(&first));
    assert!(second.is_some_and(|second| second != first && !second.is_empty()), "{answers:?}");
}
