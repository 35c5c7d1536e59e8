//! `harness bisect`.

use std::process::Command;

use serde_json::json;

use crate::support::{Folder, Run, harness};
use crate::watch::compile;

#[test]
fn the_first_version_with_a_leak_is_found_past_those_that_fail() {
    let folder = Folder::new();
    let program = compile(&folder, &[]);
    let bisect = |versions: &str, code| {
        let mut command = harness(&format!("bisect {versions} --json - --install"));
        command.args(["test {version} != broken", "--"]).arg(&program).arg("{version}").json(code)["changes"]
            .clone()
    };
    assert_eq!(
        bisect("broken,a,b,c,malloc,list crash", 0),
        json!([{"to": "leak", "last": "c", "first": "malloc", "skipped": []}])
    );
    assert_eq!(
        bisect("malloc crash broken a", 3),
        json!([{"to": "clean", "last": "malloc", "first": "a", "skipped": ["crash", "broken"]}])
    );
    assert_eq!(bisect("a b", 3), json!([]));
    harness("bisect a b;c -- true {version}").is_refused("is no version");
    harness("bisect a b -- true").is_refused("{version} must stand in");
}

#[test]
fn a_range_of_commits_is_bisected() {
    let folder = Folder::new();
    compile(&folder, &[]);
    let git = |arguments: &str| {
        let mut git = Command::new("git");
        git.args(["-c", "user.name=test", "-c", "user.email=test@localhost"]).args(arguments.split(' '));
        git.current_dir(folder.path("")).exits(0)
    };
    git("init -q");
    for fault in ["a", "b", "c", "malloc", "list"] {
        folder.write("fault", fault);
        git("add fault");
        git("commit -qm step");
    }
    let mut bisect = harness("bisect --git HEAD~4..HEAD --install");
    bisect.args(["git show {version}:fault > chosen", "--", "sh", "-c", "exec ./subject $(cat chosen)"]);
    let (screen, first) = (bisect.current_dir(folder.path("")).exits(0), git("rev-parse --short HEAD~1"));
    assert!(screen.starts_with(&format!("{} is the first version with the leak", first.trim())), "{screen}");
}
