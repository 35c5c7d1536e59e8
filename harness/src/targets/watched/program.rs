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
const COLLECTORS: [&str; 2] = [GO, "_ZN2v87Isolate"];
/// The same, where the runtime is a library.
const COLLECTOR_LIBRARIES: [&str; 2] = ["/libjvm.so", "/libnode.so"];
/// A shell allocates all the time and frees little, for as long as a script such as pyenv's or a
/// container's entry point takes to start the real program. Its RSS is enough to judge it by.
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "ksh"];

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Contents {
    /// One that does not go through `malloc`.
    pub allocator: Option<&'static str>,
    pub has_collector: bool,
    pub is_shell: bool,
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
            has_collector: COLLECTORS.into_iter().any(holds),
        }
    }
}

pub(super) fn is_a_collector(library: &str) -> bool {
    COLLECTOR_LIBRARIES.iter().any(|name| library.contains(name))
}
