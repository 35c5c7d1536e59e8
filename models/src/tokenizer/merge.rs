//! The loop that both algorithms share: join the best adjacent pair until none can be joined.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::TokenId;

/// A run of the input's bytes, and its token if it has one.
#[derive(Debug, Clone, Copy)]
pub(super) struct Symbol {
    pub start: usize,
    pub end: usize,
    pub token: Option<TokenId>,
}

/// Merges `symbols`, which must tile their input, in O(n log n). `join` gives the rank and the result
/// of joining two neighbours; the lowest rank goes first, and the leftmost among equals.
pub(super) fn merge(symbols: &mut Vec<Symbol>, join: impl Fn(&Symbol, &Symbol) -> Option<(u32, TokenId)>) {
    let count = symbols.len();
    // A symbol that has been absorbed is left empty, and these links skip it.
    let mut next: Vec<usize> = (1..=count).collect();
    let mut previous: Vec<Option<usize>> = (0..count).map(|index| index.checked_sub(1)).collect();
    let candidate = |symbols: &[Symbol], left: usize, right: usize| {
        let (rank, token) = join(&symbols[left], symbols.get(right)?)?;
        Some(Reverse((rank, left, symbols[right].end, token)))
    };
    let mut queue: BinaryHeap<_> = (0..count).filter_map(|left| candidate(symbols, left, left + 1)).collect();

    while let Some(Reverse((_, left, end, token))) = queue.pop() {
        let right = next[left];
        let absorbed = symbols[left].start == symbols[left].end;
        if absorbed || symbols.get(right).is_none_or(|symbol| symbol.end != end) {
            continue;
        }
        symbols[left] = Symbol { end, token: Some(token), ..symbols[left] };
        symbols[right].start = end;
        next[left] = next[right];
        if let Some(link) = previous.get_mut(next[left]) {
            *link = Some(left);
        }
        queue.extend(previous[left].and_then(|before| candidate(symbols, before, left)));
        queue.extend(candidate(symbols, left, next[left]));
    }
    symbols.retain(|symbol| symbol.start < symbol.end);
}
