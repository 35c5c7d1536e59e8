//! What one step computes: a ragged batch with a row for each token.

use std::ops::Range;

use plateau_models::TokenId;

use crate::capacity::{BLOCK_TOKENS, BlockId, Capacity};

/// What is wanted of a row, besides its keys and values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Output {
    Logits,
    HiddenState,
}

/// A sequence's rows are adjacent and in order of position.
#[derive(Debug, Clone)]
pub(crate) struct Row {
    pub token: TokenId,
    pub position: usize,
    /// The position after the last of its sequence in this batch.
    pub chunk_end: usize,
    /// Whether it is of the second text of a pair, such as the document that is ranked against a query.
    pub is_of_second_text: bool,
    pub output: Option<Output>,
    /// Where its sequence's blocks are in the batch's tables. If the model has windows, as many for those follow.
    pub table: Range<usize>,
}

/// A layer as the KV cache knows it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct KvLayer {
    pub window: Option<usize>,
    /// Its number within its cache.
    pub place: usize,
    /// If not, a token attends to the later ones of its sequence too.
    pub is_causal: bool,
}

/// A sequence's rows, and the slot that has its recurrent state.
#[derive(Debug, Clone)]
pub(crate) struct StateRun {
    pub slot: usize,
    pub rows: Range<usize>,
    /// Whether they begin the sequence, so that the state starts from zero.
    pub is_start: bool,
    /// How many of the last are draft tokens, which must not change the state, and the first's number among the batch's.
    pub drafts: usize,
    pub first_draft: usize,
}

impl StateRun {
    pub fn certain_rows(&self) -> Range<usize> {
        self.rows.start..self.rows.end - self.drafts
    }

    pub fn draft_rows(&self) -> Range<usize> {
        self.rows.end - self.drafts..self.rows.end
    }
}

#[derive(Debug, Clone)]
pub(crate) enum StateUpdate {
    Copy {
        from: usize,
        to: usize,
    },
    /// These draft tokens of the last batch were right, and now go through the slot's state.
    Accept {
        slot: usize,
        drafts: Range<usize>,
    },
}

impl StateUpdate {
    /// Between two batches, each draft token may be accepted by itself, and each sequence may save a state and restore one.
    pub fn most_pending(capacity: &Capacity) -> usize {
        capacity.checkpoints.map_or(0, |_| capacity.drafts + 2 * capacity.sequences)
    }
}

pub(crate) struct Batch {
    pub rows: Vec<Row>,
    /// For a model with recurrent layers: a run for each sequence, and what is to be done to the states first, in order.
    pub state_runs: Vec<StateRun>,
    pub state_updates: Vec<StateUpdate>,
    tables: Vec<BlockId>,
}

impl Batch {
    /// A dry run needs no room.
    pub fn with_capacity(capacity: Option<&Capacity>) -> Self {
        let (rows, blocks) =
            capacity.map_or((0, 0), |&Capacity { rows, sequences, longest, window, .. }| {
                (rows, (1 + usize::from(window.is_some())) * sequences * longest.div_ceil(BLOCK_TOKENS))
            });
        Self {
            rows: Vec::with_capacity(rows),
            state_runs: Vec::with_capacity(
                capacity.map_or(0, |capacity| capacity.checkpoints.map_or(0, |_| capacity.sequences)),
            ),
            state_updates: Vec::with_capacity(capacity.map_or(0, StateUpdate::most_pending)),
            tables: Vec::with_capacity(blocks),
        }
    }

    pub fn clear(&mut self) {
        self.rows.clear();
        self.state_runs.clear();
        self.state_updates.clear();
        self.tables.clear();
    }

    /// Adds a sequence's `tokens`, which start at `position`, and asks for the `output` of those at the `wanted` positions.
    pub fn push(
        &mut self,
        tokens: &[TokenId],
        position: usize,
        (output, wanted): (Output, Range<usize>),
        [blocks, in_windows]: [&[BlockId]; 2],
    ) {
        let table = self.tables.len()..self.tables.len() + blocks.len();
        self.tables.extend(blocks.iter().chain(in_windows));
        self.rows.extend(tokens.iter().enumerate().map(|(offset, &token)| Row {
            token,
            position: position + offset,
            chunk_end: position + tokens.len(),
            is_of_second_text: false,
            output: wanted.contains(&(position + offset)).then_some(output),
            table: table.clone(),
        }));
    }

    /// The blocks of all its sequences, which each row's `table` is a range of.
    pub fn tables(&self) -> &[BlockId] {
        &self.tables
    }

    #[inline]
    pub fn table(&self, row: &Row, layer: KvLayer) -> &[BlockId] {
        let start = if layer.window.is_some() { row.table.end } else { row.table.start };
        &self.tables[start..][..row.table.len()]
    }
}

/// The sizes that decide what a step costs.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct StepShape {
    /// Tokens in the batch, and how many of them have logits.
    pub rows: u64,
    pub outputs: u64,
    /// Over all rows, the tokens that each attends to.
    pub attended: u64,
    /// Over all sequences, the tokens whose keys and values are read.
    pub history: u64,
}

impl StepShape {
    /// Adds a sequence that computes `tokens` from `position` on.
    pub fn add(&mut self, position: u64, tokens: u64, outputs: u64) {
        self.rows += tokens;
        self.outputs += outputs;
        self.attended += tokens * position + tokens * (tokens + 1) / 2;
        self.history += position + tokens;
    }

    pub(crate) fn of(batch: &Batch) -> Self {
        let mut shape = Self::default();
        for rows in batch.rows.chunk_by(|a, b| a.table == b.table) {
            shape.add(
                rows[0].position as u64,
                rows.len() as u64,
                rows.iter().filter(|row| row.output == Some(Output::Logits)).count() as u64,
            );
        }
        shape
    }
}
