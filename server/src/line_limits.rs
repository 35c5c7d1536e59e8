//! llama-server's limits for an editor's completions, which end one at a line: `n_indent` and `t_max_predict_ms`.

use std::time::Duration;

#[derive(Debug, Clone, Copy, Default)]
pub struct LineLimits {
    /// The answer ends before a line that is indented by fewer characters.
    least_indent: usize,
    /// It ends at the first line break after so long.
    time: Option<Duration>,
    /// The indentation so far, while a new line has nothing else.
    indent: Option<usize>,
}

impl LineLimits {
    pub fn new(least_indent: usize, time: Option<Duration>) -> Self {
        Self { least_indent, time, indent: None }
    }

    /// Takes the next text of an answer that began `elapsed` ago. If the answer ends in it, gives the length to keep.
    pub fn end_in(&mut self, text: &str, elapsed: Duration) -> Option<usize> {
        for (at, character) in text.char_indices() {
            self.indent = match (character, self.indent) {
                ('\n', _) if self.time.is_some_and(|time| elapsed > time) => return Some(at + 1),
                ('\n', _) => Some(0),
                (' ' | '\t' | '\r', indent) => indent.map(|indent| indent + 1),
                (_, Some(indent)) if indent < self.least_indent => return Some(at),
                _ => None,
            };
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_ends_at_a_line_that_is_too_shallow_or_too_late() {
        let mut limits = LineLimits::new(2, Some(Duration::from_secs(1)));
        let ends = ["a\n\n  b\n", " ", "c"].map(|text| limits.end_in(text, Duration::ZERO));
        assert_eq!(ends, [None, None, Some(0)]);
        assert_eq!(LineLimits::new(0, Some(Duration::ZERO)).end_in("a\nb", Duration::from_secs(1)), Some(2));
    }
}
