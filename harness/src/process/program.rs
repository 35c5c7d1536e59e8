//! What a program brings with it, by text that its code holds even when stripped.

use std::fs::File;

use crate::sensors::process::Process;

const ALLOCATORS: [(&str, &str); 4] = [
    ("<jemalloc>: ", "jemalloc"),
    ("mimalloc: ", "mimalloc"),
    ("tcmalloc: ", "tcmalloc"),
    (GO, "Go's allocator"),
];
const GO: &str = "runtime.mallocgc";
/// What shows each, in a program and in the name of a library.
const COLLECTORS: [(&str, Collector); 2] = [(GO, Collector::Go), ("_ZN2v87Isolate", Collector::Node)];
const COLLECTOR_LIBRARIES: [(&str, Collector); 2] =
    [("/libjvm.so", Collector::Jvm), ("/libnode.so", Collector::Node)];
/// A shell allocates all the time and frees little, for as long as a script such as pyenv's or a
/// container's entry point takes to start the real program. Its RSS is enough to judge it by.
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "ksh"];

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Contents {
    /// One that does not go through `malloc`.
    pub allocator: Option<&'static str>,
    pub collector: Option<Collector>,
    pub is_shell: bool,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "attaching is for x86-64"))]
    pub is_python: bool,
}

impl Contents {
    pub fn of(process: &Process) -> Self {
        // SAFETY: the kernel refuses writes to a program while it runs.
        let program = File::open(process.path("exe")).and_then(|file| unsafe { memmap2::Mmap::map(&file) });
        let holds = |sign: &str| {
            program.as_ref().is_ok_and(|program| memchr::memmem::find(program, sign.as_bytes()).is_some())
        };
        Self {
            allocator: ALLOCATORS.into_iter().find(|(sign, _)| holds(sign)).map(|(_, name)| name),
            is_shell: SHELLS.iter().any(|shell| process.program().ends_with(shell)),
            is_python: holds("Py_GetVersion"),
            collector: COLLECTORS.into_iter().find(|(sign, _)| holds(sign)).map(|(_, collector)| collector),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Collector {
    Go,
    Node,
    Jvm,
}

impl Collector {
    pub fn in_library(path: &str) -> Option<Self> {
        COLLECTOR_LIBRARIES.into_iter().find(|(name, _)| path.contains(name)).map(|(_, collector)| collector)
    }

    /// `pid` is how a shell can name the process.
    pub fn tools(self, pid: &str) -> String {
        match self {
            Self::Go => "Go's own profile names the lines. With net/http/pprof served on port 6060, run: go tool pprof -top \
                         -inuse_space 'http://localhost:6060/debug/pprof/heap?gc=1&seconds=60'".into(),
            Self::Node => "Node's own snapshots name the holder. Start it with --heapsnapshot-signal=SIGUSR2, run `kill -USR2 \
                           $(pgrep -n node)` twice, a minute apart, and compare the two files in Chrome's DevTools.".into(),
            Self::Jvm => format!(
                "The JVM's own tools name the class and the holder. Run `jcmd {pid} GC.class_histogram` twice, a minute \
                 apart, and then `jcmd {pid} GC.heap_dump heap.hprof`."
            ),
        }
    }
}
