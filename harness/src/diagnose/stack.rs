//! Telling a program's own frames from the plumbing that every allocation passes through.

use std::fmt;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Frame {
    /// An offset in hexadecimal if there is no symbol.
    pub function: String,
    pub source: Option<(String, u32)>,
    /// The name of the program or library; empty for a frame of an interpreter.
    pub module: String,
}

const PLUMBING_FUNCTIONS: [&str; 14] = [
    "alloc::",
    "core::",
    "std::",
    "hashbrown::",
    "__rust",
    "plateau_harness::probe::",
    "plateau_harness::trace::",
    "plateau_harness::workload::drive::",
    "memmap2::",
    "operator new",
    "__gnu_cxx::",
    "_Py",
    "PyMem_",
    "PyObject_",
];
const C_FUNCTIONS: [&str; 11] = [
    "malloc",
    "calloc",
    "realloc",
    "aligned_alloc",
    "memalign",
    "posix_memalign",
    "valloc",
    "pvalloc",
    "mmap",
    "mmap64",
    "mremap",
];
const PLUMBING_FILES: [&str; 5] =
    ["/rustc/", "/rust/deps/", "/lib/rustlib/", "/include/c++/", "probe/hooks.rs"];
const PLUMBING_MODULES: [&str; 10] = [
    "libc.so",
    "libc-",
    "libpthread",
    "ld-linux",
    "libstdc++",
    "libc++",
    "libpython",
    "libffi",
    "_ctypes",
    "python",
];

impl Frame {
    pub fn is_plumbing(&self) -> bool {
        if self.module.is_empty() {
            return false;
        }
        let name = self.function.trim_start_matches('<');
        // A C++ template is demangled with its return type first.
        let is_template =
            self.function.split_once('<').filter(|(head, _)| !head.is_empty() && !head.contains('('));
        let after_type = is_template.and_then(|(head, _)| head.rsplit(' ').next()).unwrap_or(name);
        PLUMBING_FUNCTIONS.iter().any(|prefix| after_type.starts_with(prefix))
            || C_FUNCTIONS.contains(&self.function.as_str())
            || PLUMBING_MODULES.iter().any(|prefix| self.module.starts_with(prefix))
            || self
                .source
                .as_ref()
                .is_some_and(|(file, _)| PLUMBING_FILES.iter().any(|part| file.contains(part)))
    }

    /// Whether the plumbing above the first own frame is that of starting a thread.
    pub fn starts_a_thread(stack: &[Self]) -> bool {
        let creates = |frame: &Self| {
            ["pthread_create", "thread::", "_dl_allocate_tls"]
                .iter()
                .any(|name| frame.function.contains(name))
        };
        stack
            .iter()
            .take_while(|frame| frame.is_plumbing())
            .any(|frame| creates(frame) && !frame.function.contains("local"))
    }

    /// Whether it is V8's or the JVM's, which grow as their collectors and compilers see fit.
    pub fn is_of_a_collected_runtime(&self) -> bool {
        self.function.starts_with("v8::") || self.module.starts_with("libjvm")
    }

    /// A stack as reports show it: the program's own frames, innermost first.
    pub fn show(stack: &[Self]) -> Vec<String> {
        let own: Vec<String> =
            stack.iter().filter(|frame| !frame.is_plumbing()).map(Self::to_string).collect();
        let is_tracer = |frame: &&Self| frame.function.starts_with("plateau_harness::");
        if own.is_empty() { stack.iter().skip_while(is_tracer).map(Self::to_string).collect() } else { own }
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.source {
            Some((file, line)) => write!(f, "{} at {file}:{line}", self.function),
            None => write!(f, "{} in {}", self.function, self.module),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Frame;

    #[test]
    fn plumbing_is_known_with_or_without_debug_information() {
        for (function, file, module, plumbing) in [
            ("alloc::vec::Vec<T,A>::push", None, "app", true),
            ("<alloc::string::String as core::clone::Clone>::clone", None, "app", true),
            ("<T as app::Spec>::build", Some("/rustc/5980/library/alloc/src/slice.rs"), "app", true),
            ("<app::Cache as core::clone::Clone>::clone", None, "app", false),
            ("void std::vector<int>::_M_realloc_insert<int>(int&&)", None, "libllama.so", true),
            ("server_cache::alloc(std::vector<int> const&)", None, "llama-server", false),
            ("strdup", None, "libc.so.6", true),
            ("malloc_pool", None, "app", false),
            ("_Python_like_name", Some("app.py"), "", false),
        ] {
            let frame = Frame {
                function: function.into(),
                source: file.map(|file: &str| (file.into(), 1)),
                module: module.into(),
            };
            assert_eq!(frame.is_plumbing(), plumbing, "{function}");
        }
    }
}
