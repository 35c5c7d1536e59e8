//! Pre-tokenizers. Each is published as a regular expression with look-ahead; written out by hand they
//! run in linear time and need no automaton cache that would grow with the text.

use unicode_general_category::{GeneralCategory as Category, get_general_category};

use crate::error::{Result, unsupported};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Splitter {
    Gpt2,
    /// Every digit alone, and GPT-2's rule between them.
    DigitsThenGpt2,
    Llama3,
}

impl Splitter {
    pub fn named(name: Option<&str>) -> Result<Self> {
        match name {
            Some("gpt-2") => Ok(Self::Gpt2),
            Some("smollm" | "starcoder" | "refact") => Ok(Self::DigitsThenGpt2),
            Some("llama-bpe" | "llama3" | "llama-v3") => Ok(Self::Llama3),
            Some(other) => Err(unsupported!("the pre-tokenizer {other:?} is not supported")),
            None => Err(unsupported!(
                "tokenizer.ggml.pre is missing, so text could be split wrongly: convert the model again"
            )),
        }
    }

    pub fn split(self, text: &str, mut word: impl FnMut(&str)) {
        let mut words = |mut rest: &str, first: fn(&str) -> usize| {
            while !rest.is_empty() {
                let (head, tail) = rest.split_at(first(rest));
                word(head);
                rest = tail;
            }
        };
        match self {
            Self::Gpt2 => words(text, gpt2_word),
            Self::Llama3 => words(text, llama3_word),
            Self::DigitsThenGpt2 => {
                for part in text.split_inclusive(char::is_numeric) {
                    let (before, digit) = part.split_at(part.trim_end_matches(char::is_numeric).len());
                    words(before, gpt2_word);
                    words(digit, str::len);
                }
            }
        }
    }
}

fn is_letter(character: char) -> bool {
    use Category::{LowercaseLetter, ModifierLetter, OtherLetter, TitlecaseLetter, UppercaseLetter};
    matches!(
        get_general_category(character),
        UppercaseLetter | LowercaseLetter | TitlecaseLetter | ModifierLetter | OtherLetter
    )
}

fn is_symbol(character: char) -> bool {
    !(character.is_whitespace() || character.is_numeric() || is_letter(character))
}

fn is_newline(character: char) -> bool {
    matches!(character, '\r' | '\n')
}

/// Where the run of `class` that starts at `from` ends, if there is one.
fn run(text: &str, from: usize, class: fn(char) -> bool) -> Option<usize> {
    Some(text.len() - text[from..].trim_start_matches(class).len()).filter(|end| *end > from)
}

fn contraction(text: &str, equal: fn(&str, &str) -> bool) -> Option<usize> {
    let starts = |suffix: &&str| text.get(..suffix.len()).is_some_and(|head| equal(head, suffix));
    ["'s", "'t", "'re", "'ve", "'m", "'ll", "'d"].into_iter().find(starts).map(str::len)
}

/// A run of white space, less the last character if that can lead the next word.
fn blanks(text: &str) -> usize {
    let end = run(text, 0, char::is_whitespace).expect("every other character starts a word");
    let last = text.floor_char_boundary(end - 1);
    if end < text.len() && last > 0 { last } else { end }
}

/// The length of the first word: a contraction, or letters, digits or symbols after an optional space.
fn gpt2_word(text: &str) -> usize {
    let space = usize::from(text.starts_with(' '));
    contraction(text, str::eq)
        .or_else(|| {
            [is_letter, char::is_numeric, is_symbol].into_iter().find_map(|class| run(text, space, class))
        })
        .unwrap_or_else(|| blanks(text))
}

/// As GPT-2's, but any one sign may lead letters, digits go in threes, and newlines stay with what precedes them.
fn llama3_word(text: &str) -> usize {
    let can_lead = |first: &char| !(is_newline(*first) || first.is_numeric() || is_letter(*first));
    let lead = text.chars().next().filter(can_lead).map_or(0, char::len_utf8);
    let digits =
        || text.chars().take(3).take_while(|c| c.is_numeric()).map(char::len_utf8).reduce(|a, b| a + b);
    let symbols = || {
        let end = run(text, usize::from(text.starts_with(' ')), is_symbol)?;
        Some(run(text, end, is_newline).unwrap_or(end))
    };
    let lines = || Some(text[..run(text, 0, char::is_whitespace)?].rfind(is_newline)? + 1);
    contraction(text, str::eq_ignore_ascii_case)
        .or_else(|| run(text, lead, is_letter))
        .or_else(digits)
        .or_else(symbols)
        .or_else(lines)
        .unwrap_or_else(|| blanks(text))
}

#[cfg(test)]
mod tests {
    use super::Splitter;

    fn words(splitter: Splitter, text: &str) -> Vec<String> {
        let mut words = Vec::new();
        splitter.split(text, |word| words.push(word.to_owned()));
        words
    }

    #[test]
    fn each_splitter_follows_its_own_rules() {
        let text = "I'LL pay  12345!\n\n ok's";
        assert_eq!(words(Splitter::Gpt2, text).join("|"), "I|'|LL| pay| | 12345|!|\n\n| ok|'s");
        assert_eq!(words(Splitter::DigitsThenGpt2, text).join("|"), "I|'|LL| pay|  |1|2|3|4|5|!|\n\n| ok|'s");
        assert_eq!(words(Splitter::Llama3, text).join("|"), "I|'LL| pay| | |123|45|!\n\n| ok|'s");
    }

    #[test]
    fn words_tile_any_text() {
        let alphabet: Vec<char> = "aZ's \n\r\t\u{a0}\u{2003}19½.-é\u{301}語🦙\0".chars().collect();
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let text: String = (0..rng.usize(..24)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect();
            for splitter in [Splitter::Gpt2, Splitter::DigitsThenGpt2, Splitter::Llama3] {
                let words = words(splitter, &text);
                assert!(words.iter().all(|word| !word.is_empty()), "{text:?}");
                assert_eq!(words.concat(), text);
            }
        }
    }
}
