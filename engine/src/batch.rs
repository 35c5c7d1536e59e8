//! What one step computes: a ragged batch with a row for each token.

use std::ops::Range;

use plateau_models::TokenId;

use crate::blocks::BlockId;

/// A sequence's rows are adjacent and in order of position.
#[derive(Debug, Clone)]
pub(crate) struct Row {
    pub token: TokenId,
    pub position: usize,
    /// Whether its logits are wanted.
    pub output: bool,
    /// Where its sequence's blocks are in the batch's tables.
    pub table: Range<usize>,
}

pub(crate) struct Batch {
    pub rows: Vec<Row>,
    tables: Vec<BlockId>,
}

impl Batch {
    pub fn with_capacity(rows: usize, blocks: usize) -> Self {
        Self { rows: Vec::with_capacity(rows), tables: Vec::with_capacity(blocks) }
    }

    pub fn clear(&mut self) {
        self.rows.clear();
        self.tables.clear();
    }

    /// Adds a sequence's `tokens`, which start at `position`, and asks for the logits of the last `outputs`.
    pub fn push(&mut self, tokens: &[TokenId], position: usize, outputs: usize, blocks: &[BlockId]) {
        let table = self.tables.len()..self.tables.len() + blocks.len();
        self.tables.extend_from_slice(blocks);
        self.rows.extend(tokens.iter().enumerate().map(|(offset, &token)| Row {
            token,
            position: position + offset,
            output: offset + outputs >= tokens.len(),
            table: table.clone(),
        }));
    }

    #[inline]
    pub fn table(&self, row: &Row) -> &[BlockId] {
        &self.tables[row.table.clone()]
    }
}
