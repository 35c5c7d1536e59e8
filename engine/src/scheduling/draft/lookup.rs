//! Finds where a sequence's newest tokens have stood before.

use plateau_models::TokenId;

/// Enough to tell apart the lines of a program that begin alike.
const LONGEST: usize = 32;

/// The latest of the longest earlier matches of the end of `tokens`: its length, and the position after it.
pub(super) fn repeat(tokens: &[TokenId]) -> Option<(usize, usize)> {
    let (newest, earlier) = tokens.split_last()?;
    let mut best = None;
    for (last, _) in earlier.iter().enumerate().rev().filter(|(_, token)| *token == newest) {
        let pairs = tokens[..=last].iter().rev().zip(tokens.iter().rev());
        let length = pairs.take(LONGEST).take_while(|(a, b)| a == b).count();
        best = best.max(Some((length, last + 1)));
        if length == LONGEST {
            break;
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let found = |text: &str| repeat(&Vec::from_iter(text.bytes().map(|byte| TokenId(byte.into()))));
        assert_eq!(
            ["", "abc", "abc1bc2abc", "ab1ab2ab"].map(found),
            [None, None, Some((3, 3)), Some((2, 5))]
        );
        assert_eq!(found(&"a".repeat(100)), Some((LONGEST, 99)));
    }
}
