//! The loop that both algorithms share: join the best adjacent pair until none can be joined.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::TokenId;
use super::vocab::Vocab;
use crate::error::{Result, invalid};
use crate::gguf::Metadata;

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

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rule {
    pair: (TokenId, TokenId),
    rank: u32,
    result: TokenId,
}

/// A file's list of merges, sorted by pair.
pub(super) struct MergeRules(Box<[Rule]>);

impl MergeRules {
    pub fn new(metadata: &Metadata, vocab: &Vocab) -> Result<Self> {
        let merges = metadata.texts("tokenizer.ggml.merges")?;
        let merges = merges.ok_or_else(|| invalid!("the key tokenizer.ggml.merges is missing"))?;
        let find = |text: &str| vocab.find(text.as_bytes());
        let rule = |(rank, line): (u32, &str)| {
            let (left, right) = line.split_once(' ')?;
            Some(Rule { pair: (find(left)?, find(right)?), rank, result: find(&[left, right].concat())? })
        };
        let mut rules: Vec<Rule> = (0..).zip(merges).filter_map(rule).collect();
        rules.sort_unstable();
        rules.dedup_by_key(|rule| rule.pair);
        Ok(Self(rules.into()))
    }

    /// The rank and the result of joining two neighbours, if a rule does.
    pub fn join(&self, left: &Symbol, right: &Symbol) -> Option<(u32, TokenId)> {
        let pair = (left.token?, right.token?);
        let rule = &self.0[self.0.binary_search_by_key(&pair, |rule| rule.pair).ok()?];
        Some((rule.rank, rule.result))
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.0)
    }
}
