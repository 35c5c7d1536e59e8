//! A hunt as an assertion in a `#[test]`.

use std::process::Command;

use crate::judge::Verdict;
use crate::subject::{Error, Setup, Subject};
use crate::targets::hunt::Hunt;

const ALONE: &str = "PLATEAU_TEST_ALONE";

impl Hunt {
    /// Panics with the report unless the verdict is clean.
    ///
    /// Tests share a process, and so a heap. This runs the calling test again in a process of its own,
    /// so what the test does before the call happens twice.
    #[track_caller]
    pub fn assert_flat<S: Subject + 'static>(&self, load: impl FnMut(&mut Setup) -> Result<S, Error>) {
        Self::alone(|| {
            let report = self.run(load).unwrap_or_else(|error| panic!("the hunt could not start: {error}"));
            assert!(report.verdict == Verdict::Clean, "\n{}", report.to_text());
        });
    }

    /// Runs `test` in a process in which the calling `#[test]` is the only one, and panics if it does.
    #[track_caller]
    pub fn alone(test: impl FnOnce()) {
        let thread = std::thread::current();
        let Some(name) = thread.name().filter(|name| *name != "main" && std::env::var_os(ALONE).is_none())
        else {
            return test();
        };
        let program = std::env::current_exe().expect("the test program's path");
        let arguments = [name, "--exact", "--include-ignored", "--nocapture", "--test-threads=1"];
        let output =
            Command::new(program).args(arguments).env(ALONE, "1").output().expect("the test program starts");
        let [out, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(out.contains("running 1 test"), "call this on the test's own thread, not on {name:?}");
        assert!(output.status.success(), "{errors}");
    }
}
