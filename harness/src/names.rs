//! Names of native functions, as reports show them and as `compare` matches them.

const PLUMBING_PREFIXES: [&str; 13] = [
    "alloc::",
    "core::",
    "std::",
    "hashbrown::",
    "__rust",
    "plateau_harness::targets::",
    "memmap2::",
    "operator new",
    "__gnu_cxx::",
    "_Py",
    "PyMem_",
    "PyObject_",
    "__libc_start",
];
/// Also matches the wrappers that C programs put around these, such as `xmalloc` and `ggml_aligned_malloc`.
const PLUMBING_ENDINGS: [&str; 6] = ["malloc", "calloc", "realloc", "memalign", "aligned_alloc", "strdup"];
const PLUMBING_NAMES: [&str; 8] =
    ["valloc", "pvalloc", "mmap", "mmap64", "mremap", "close", "fclose", "_start"];

/// Whether a function is one that every allocation passes through, whatever it is for.
pub(crate) fn is_plumbing(function: &str) -> bool {
    let name = function.trim_start_matches('<');
    PLUMBING_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || PLUMBING_ENDINGS.iter().any(|ending| name.ends_with(ending))
        || PLUMBING_NAMES.contains(&name)
}

pub(crate) fn demangle(symbol: &str) -> String {
    // The default is too shallow for PyTorch's templates.
    const DEPTH: u32 = 256;
    if let Ok(name) = rustc_demangle::try_demangle(symbol) {
        return format!("{name:#}");
    }
    if !symbol.starts_with("_Z") {
        return symbol.into();
    }
    let parsed = cpp_demangle::Symbol::new_with_options(
        symbol,
        &cpp_demangle::ParseOptions::default().recursion_limit(DEPTH),
    );
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type().recursion_limit(DEPTH);
    let name = parsed.ok().and_then(|parsed| parsed.demangle_with_options(&options).ok());
    name.map_or_else(|| leading_identifiers(symbol), |name| shorten(&name))
}

/// What can be read of a C++ symbol that cannot be parsed whole: its scopes, each of which follows its length.
fn leading_identifiers(symbol: &str) -> String {
    let is_digit = |character: char| character.is_ascii_digit();
    let (marks, mut rest) = symbol.split_at(symbol.find(is_digit).unwrap_or(symbol.len()));
    let mut names = Vec::from_iter(marks.contains("St").then_some("std"));
    while let Some((length, tail)) = rest.find(|character| !is_digit(character)).map(|end| rest.split_at(end))
        && let Some((name, tail)) = length.parse().ok().and_then(|length| tail.split_at_checked(length))
    {
        names.push(name);
        rest = tail;
    }
    if names.is_empty() { symbol.into() } else { names.join("::") }
}

/// A C++ name without its return type, its parameters or its template arguments.
pub(crate) fn shorten(name: &str) -> String {
    let name = name.replace("(anonymous namespace)::", "");
    let (mut short, mut depth) = (String::new(), 0usize);
    for character in name.chars() {
        let is_operator =
            depth == 0 && short.trim_end_matches(['<', '>', '(', '-', '=']).ends_with("operator");
        match character {
            '(' if is_operator && !short.ends_with("operator") => depth += 1,
            '<' | '>' | '(' | ')' if is_operator => short.push(character),
            '<' | '(' => depth += 1,
            '>' | ')' => depth = depth.saturating_sub(1),
            _ if depth == 0 => short.push(character),
            _ => {}
        }
    }
    let short =
        short.split(" [clone").next().unwrap_or_default().replace(" const", "").replace("[abi:cxx11]", "");
    let name = short.find("operator").unwrap_or(short.len());
    short[short[..name].trim_end().rfind(' ').map_or(0, |space| space + 1)..].trim_end().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_short_and_readable() {
        for (symbol, name) in [
            ("main", "main"),
            ("_ZN3c109alloc_cpuEm", "c10::alloc_cpu"),
            (
                "_ZNSt6vectorIiSaIiEE17_M_realloc_insertIJiEEEvN9__gnu_cxx17__normal_iteratorIPiS1_EEDpOT_",
                "std::vector::_M_realloc_insert",
            ),
            ("_ZN2at12_GLOBAL__N_14fillEv.isra.0", "at::fill"),
            ("_ZNK5cacheclEi", "cache::operator()"),
            ("_ZN5cachelsEi", "cache::operator<<"),
            ("_Znwm", "operator new"),
            ("_ZN3app5Cache3putI?not-a-known-mangling", "app::Cache::put"),
            ("_ZN3app5Cache3put17h0123456789abcdefE", "app::Cache::put"),
        ] {
            assert_eq!(demangle(symbol), name);
        }
        assert_eq!(
            shorten("void server::save<int, std::less<int> >(std::vector<int> const&) const"),
            "server::save"
        );
    }

    #[test]
    fn plumbing_is_known_by_name() {
        let plumbing =
            ["alloc::vec::Vec<T,A>::push", "<alloc::string::String as core::clone::Clone>::clone", "xmalloc"];
        assert!(plumbing.into_iter().all(is_plumbing));
        assert!(
            !["<app::Cache as core::clone::Clone>::clone", "server_cache::alloc", "malloc_pool"]
                .into_iter()
                .any(is_plumbing)
        );
    }
}
