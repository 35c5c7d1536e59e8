//! Cuts text into words by a pre-tokenizer's patterns.
//!
//! Each is compiled whole into an automaton, which has no cache that would grow with the text and never backtracks.

use regex_automata::dfa::{Automaton, StartKind, dense};
use regex_automata::{Anchored, Input};

use super::patterns::{BLANKS, LAST_BLANKS, PRE_TOKENIZERS};
use crate::error::{Result, unsupported};

enum Pattern {
    /// If it has a second pattern, that stands for [`BLANKS`], whose look-ahead an automaton lacks.
    Matches(Box<dense::DFA<Vec<u32>>>),
    /// Trying this at each blank of a long run would take quadratic time.
    LastBlanks,
}

pub(super) struct Splitter {
    stages: Vec<Pattern>,
    pub takes_whole_words: bool,
}

impl Splitter {
    pub fn named(name: Option<&str>) -> Result<Self> {
        let name = name.ok_or_else(|| {
            unsupported!(
                "tokenizer.ggml.pre is missing, so text could be split wrongly: convert the model again"
            )
        })?;
        let known = PRE_TOKENIZERS.iter().find(|known| known.names.contains(&name));
        let known = known.ok_or_else(|| unsupported!("the pre-tokenizer {name:?} is not supported"))?;
        Ok(Self {
            stages: known.patterns.iter().map(|pattern| Pattern::new(pattern)).collect(),
            takes_whole_words: known.takes_whole_words,
        })
    }

    pub fn split(&self, text: &str, mut word: impl FnMut(&str)) {
        split(&self.stages, text, &mut word);
    }

    pub fn heap_bytes(&self) -> usize {
        self.stages
            .iter()
            .map(|stage| if let Pattern::Matches(automaton) = stage { automaton.memory_usage() } else { 0 })
            .sum()
    }
}

impl Pattern {
    fn new(pattern: &str) -> Self {
        if pattern == LAST_BLANKS {
            return Self::LastBlanks;
        }
        let patterns = pattern.strip_suffix(BLANKS).map_or(vec![pattern], |words| vec![words, r"\s+"]);
        let automaton = dense::Builder::new()
            .configure(dense::Config::new().start_kind(StartKind::Anchored))
            .build_many(&patterns);
        Self::Matches(automaton.expect("the table's patterns compile").into())
    }
}

/// The length of the match at the start of `text`.
fn first_match(automaton: &dense::DFA<Vec<u32>>, text: &str) -> Option<usize> {
    let found =
        automaton.try_search_fwd(&Input::new(text).anchored(Anchored::Yes)).expect("it cannot give up")?;
    let (end, is_blanks) = (found.offset(), found.pattern().as_usize() == 1);
    let last = text.floor_char_boundary(end - 1);
    Some(if is_blanks && end < text.len() && last > 0 { last } else { end })
}

fn split(stages: &[Pattern], text: &str, word: &mut impl FnMut(&str)) {
    match stages {
        _ if text.is_empty() => {}
        [] => word(text),
        [Pattern::LastBlanks, later @ ..] => {
            let (before, blanks) = text.split_at(text.trim_end().len());
            [before, blanks].into_iter().for_each(|piece| split(later, piece, word));
        }
        [Pattern::Matches(automaton), later @ ..] => {
            let (mut done, mut at) = (0, 0);
            while at < text.len() {
                let Some(length) = first_match(automaton, &text[at..]) else {
                    at = text.ceil_char_boundary(at + 1);
                    continue;
                };
                [&text[done..at], &text[at..at + length]]
                    .into_iter()
                    .for_each(|piece| split(later, piece, word));
                (done, at) = (at + length, at + length);
            }
            split(later, &text[done..], word);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(splitter: &Splitter, text: &str) -> Vec<String> {
        let mut words = Vec::new();
        splitter.split(text, |word| words.push(word.to_owned()));
        words
    }

    #[test]
    fn each_splitter_follows_its_own_rules() {
        for (name, expected) in [
            ("gpt-2", "I|'|LL| payNow| | 12345|!|\n\n| ok|'s"),
            ("smollm", "I|'|LL| payNow|  |1|2|3|4|5|!|\n\n| ok|'s"),
            ("llama-bpe", "I|'LL| payNow| | |123|45|!\n\n| ok|'s"),
            ("tekken", "I|'LL| pay|Now| | |1|2|3|4|5|!\n\n| ok|'s"),
            ("gpt-4o", "I'LL| pay|Now| | |123|45|!\n\n| ok's"),
        ] {
            assert_eq!(
                words(&Splitter::named(Some(name)).unwrap(), "I'LL payNow  12345!\n\n ok's").join("|"),
                expected
            );
        }
    }

    #[test]
    fn words_tile_any_text() {
        let alphabet: Vec<char> = "aZ's \n\r\t\u{a0}\u{2003}19½.-é\u{301}語🦙\0".chars().collect();
        let mut rng = fastrand::Rng::with_seed(1);
        for splitter in PRE_TOKENIZERS.iter().map(|known| Splitter::named(Some(known.names[0])).unwrap()) {
            for _ in 0..2000 {
                let text: String =
                    (0..rng.usize(..24)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect();
                let words = words(&splitter, &text);
                assert!(words.iter().all(|word| !word.is_empty()), "{text:?}");
                assert_eq!(words.concat(), text);
            }
        }
    }
}
