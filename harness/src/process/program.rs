//! What a program brings with it, by text that its code holds even when stripped.

use std::fs::File;
use std::path::Path;

use crate::sensors::image::Image;
use crate::sensors::memory::Memory;
use crate::sensors::process::Process;

const ALLOCATORS: [(&str, &str); 3] =
    [("<jemalloc>: ", "jemalloc"), ("mimalloc: ", "mimalloc"), ("tcmalloc: ", "tcmalloc")];
/// What shows each, in a program and in the name of a library.
const COLLECTORS: [(&str, Collector); 2] =
    [("runtime.mallocgc", Collector::Go), ("_ZN2v87Isolate", Collector::Node)];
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
    pub is_python: bool,
    /// Whether it has ONNX Runtime's allocator, which cuts tensors from large blocks of `malloc`'s.
    pub has_arena: bool,
}

impl Contents {
    pub fn of(process: &Process) -> Self {
        Self {
            is_shell: SHELLS.iter().any(|shell| process.program().ends_with(shell)),
            ..Self::of_file(&process.path("exe"))
        }
    }

    /// Of a program or a library that is loaded.
    pub fn of_file(path: &Path) -> Self {
        // SAFETY: code that is loaded is replaced by a new file, and never written to.
        let program = File::open(path).and_then(|file| unsafe { memmap2::Mmap::map(&file) });
        let holds = |sign: &str| {
            program.as_ref().is_ok_and(|program| memchr::memmem::find(program, sign.as_bytes()).is_some())
        };
        Self {
            allocator: ALLOCATORS.into_iter().find(|(sign, _)| holds(sign)).map(|(_, name)| name),
            has_arena: holds("onnxruntime::BFCArena"),
            is_shell: false,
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

    /// Whether it stores C's pointers as they are, and frees what they point to only when the program says so.
    pub fn leaves_c_heap_alone(self) -> bool {
        self == Self::Go
    }

    /// `pid` is of a process that will still be running when this is read.
    pub fn tools(self, pid: Option<u32>) -> String {
        let pid = |program: &str| pid.map_or(format!("$(pgrep -n {program})"), |pid| pid.to_string());
        match self {
            Self::Go => "Go's own profile names the lines. With net/http/pprof served on port 6060, run: go tool pprof -top \
                         -inuse_space 'http://localhost:6060/debug/pprof/heap?gc=1&seconds=60'".into(),
            Self::Node => format!("Node's own snapshots name the holder. Start it with --heapsnapshot-signal=SIGUSR2, run `kill -USR2 \
                           {}` twice, a minute apart, and compare the two files in Chrome's DevTools.", pid("node")),
            Self::Jvm => format!(
                "The JVM's own tools name the class and the holder. Run `jcmd {pid} GC.class_histogram` twice, a minute \
                 apart, and then `jcmd {pid} GC.heap_dump heap.hprof`.", pid = pid("java")
            ),
        }
    }
}

/// Sentences about the memory of a process that a search from outside cannot see into.
pub(crate) fn unseen_memory(process: &Process, memory: &Memory) -> Vec<String> {
    let Contents { allocator, collector, is_python, .. } = Contents::of(process);
    let libraries = Vec::from_iter(Image::all(memory).map(|image| image.path));
    let collector = collector.or_else(|| libraries.iter().find_map(|path| Collector::in_library(path)));
    let in_library = || {
        let is_loaded = |name: &&str| libraries.iter().any(|path| path.contains(&format!("/lib{name}")));
        ALLOCATORS.map(|(_, name)| name).into_iter().find(is_loaded)
    };
    let allocator = allocator.filter(|_| !is_python).or_else(in_library).filter(|_| collector.is_none());
    let notes = [
        collector.map(|collector| format!("Its collected heap is not seen into, and counts as unknown. {}", collector.tools(Some(process.pid)))),
        allocator.map(|name| format!("It allocates with {name}, whose blocks have no size that can be read, so the data of arrays and tensors counts as unknown.")),
        memory.mappings.open_gpu(process).map(|_| "Memory on its GPU is not counted.".into()),
    ];
    notes.into_iter().flatten().collect()
}
