//! llama-server's prompt cache, whose default cap is so large that it looks like a leak.

use std::ffi::OsString;

use crate::report::Report;

const DEFAULT_MIB: u32 = 8192;
const VARIABLE: &str = "LLAMA_ARG_CACHE_RAM";

pub(super) struct PromptCache {
    mebibytes: u32,
    is_default: bool,
}

impl PromptCache {
    /// `None` for another program, and for a cache that is off or has no cap.
    pub fn of(command: &[OsString], pid: Option<u32>) -> Option<Self> {
        let listed = |name: &str| {
            let bytes = std::fs::read(format!("/proc/{}/{name}", pid?)).unwrap_or_default();
            Some(Vec::from_iter(String::from_utf8_lossy(&bytes).split('\0').map(String::from)))
        };
        let words = listed("cmdline")
            .unwrap_or_else(|| command.iter().map(|word| word.to_string_lossy().into()).collect());
        let own = || Vec::from_iter(std::env::var(VARIABLE).map(|value| format!("{VARIABLE}={value}")));
        Self::read(&words, &listed("environ").unwrap_or_else(own))
    }

    fn read(words: &[String], environment: &[String]) -> Option<Self> {
        let is_named = |word: &String, name| word.rsplit('/').next() == Some(name);
        let is_subcommand =
            |pair: &[String]| is_named(&pair[0], "llama") && ["serve", "server"].contains(&&*pair[1]);
        if !words.iter().any(|word| is_named(word, "llama-server")) && !words.windows(2).any(is_subcommand) {
            return None;
        }
        let option =
            words.windows(2).rfind(|pair| ["--cache-ram", "--cache_ram", "-cram"].contains(&&*pair[0]));
        // The command may begin with `env`.
        let variable = || {
            environment
                .iter()
                .chain(words)
                .rev()
                .find_map(|word| word.strip_prefix(VARIABLE)?.strip_prefix('='))
        };
        let given = option.map(|pair| pair[1].as_str()).or_else(variable);
        let mebibytes =
            given.map_or(Some(DEFAULT_MIB), |text| text.parse().ok()).filter(|mebibytes| *mebibytes > 0)?;
        Some(Self { mebibytes, is_default: given.is_none() })
    }

    pub fn cap_bytes(&self) -> u64 {
        u64::from(self.mebibytes) << 20
    }

    /// Says what the growth that is still under the cap most likely is.
    pub fn explain(&self, report: &mut Report) {
        let mut filling = report
            .findings
            .iter_mut()
            .chain(&mut report.undecided)
            .filter(|finding| finding.is_under_cap)
            .peekable();
        let Some(smaller) = filling.peek().map(|largest| (largest.bytes >> 22).max(1)) else { return };
        let advice = format!(
            "llama-server keeps past prompts in a cache, which grows until it reaches its cap: {} MiB, {}. --cache-ram \
             lowers the cap, and --cache-ram 0 turns the cache off. To show that nothing else grows, watch it with \
             --cache-ram {smaller}.",
            self.mebibytes,
            if self.is_default { "the default" } else { "as it was told" },
        );
        filling.for_each(|finding| finding.advice.clone_from(&advice));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cap_is_read_from_each_spelling() {
        for (command, environment, mebibytes) in [
            ("/opt/llama-server -m a.gguf", "", Some(8192)),
            ("llama serve --cache_ram 64", "LLAMA_ARG_CACHE_RAM=5", Some(64)),
            ("llama-server", "A=1 LLAMA_ARG_CACHE_RAM=5", Some(5)),
            ("env LLAMA_ARG_CACHE_RAM=7 llama-server", "LLAMA_ARG_CACHE_RAM=5", Some(7)),
            ("llama-server -cram -1", "", None),
            ("llama-server --cache-ram 0", "", None),
            ("llama cli", "", None),
        ] {
            let [words, environment] =
                [command, environment].map(|text| Vec::from_iter(text.split(' ').map(String::from)));
            assert_eq!(
                PromptCache::read(&words, &environment).map(|cache| cache.mebibytes),
                mebibytes,
                "{command}"
            );
        }
    }
}
