//! Text that is safe to show.

/// Text from a model, a symbol or a program's output must not steer the terminal.
pub(crate) fn printable(text: &str) -> String {
    text.replace("\r\n", "\n")
        .replace(|character: char| character.is_control() && !"\n\t".contains(character), "\u{FFFD}")
}
