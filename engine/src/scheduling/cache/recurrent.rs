//! The states of recurrent layers: a slot for each running sequence, and checkpoints for the prefix cache.
//!
//! A state cannot be cut back to an earlier token, so a prompt resumes only from a checkpoint, and those are too large to keep
//! for every block. A prompt leaves one at its last full block, and others 1, 4, 16, … blocks before that. So a later prompt that
//! differs some way from the end goes back at most about four times as far. One more is left where the prompt parts from what
//! the history had, as after a shared system prompt. Decoding keeps its last two blocks, and every eighth.

use super::blocks::BlockPool;
use super::group::{CacheGroup, Holdings, NamedBlock, Progress, StateHoldings};
use crate::batch::{Batch, StateRun, StateUpdate};
use crate::capacity::{BLOCK_TOKENS, BlockId, CacheKind, Capacity};
use crate::error::Result;
use crate::memory::Memory;

const KEPT_WHILE_DECODING: usize = 8;

pub(crate) struct RecurrentStates {
    free_slots: Vec<usize>,
    /// Checkpoint n is in slot `first_checkpoint + n`.
    checkpoints: BlockPool,
    first_checkpoint: usize,
    /// What the runner is to do before the next batch.
    updates: Vec<StateUpdate>,
}

/// Whether a sequence leaves a checkpoint after its first `blocks`.
fn wants_checkpoint(own: &Holdings, blocks: usize, progress: Progress) -> bool {
    let is_power_of_4 = |distance: usize| distance.is_power_of_two() && distance.ilog2().is_multiple_of(2);
    let distance = ((progress.length - 1) / BLOCK_TOKENS).checked_sub(blocks);
    own.branch_point == Some(blocks)
        || distance.is_some_and(|distance| distance == 0 || is_power_of_4(distance))
}

impl RecurrentStates {
    pub fn new(memory: &mut Memory, capacity: &Capacity, checkpoints: usize) -> Result<Self> {
        Ok(Self {
            free_slots: (0..capacity.sequences).rev().collect(),
            checkpoints: BlockPool::new(memory, checkpoints)?,
            first_checkpoint: capacity.sequences,
            updates: Vec::with_capacity(StateUpdate::most_pending(capacity)),
        })
    }

    fn slot_of(&self, checkpoint: BlockId) -> usize {
        self.first_checkpoint + checkpoint.index()
    }

    /// Brings the state up to `position`, over the draft tokens that were right.
    fn accept_drafts(&mut self, own: &mut StateHoldings, position: usize) {
        let count = position.saturating_sub(own.position).min(own.drafts.len());
        if let Some(slot) = own.slot.filter(|_| count > 0) {
            self.updates
                .push(StateUpdate::Accept { slot, drafts: own.drafts.start..own.drafts.start + count });
            (own.position, own.drafts.start) = (own.position + count, own.drafts.start + count);
        }
    }
}

impl CacheGroup for RecurrentStates {
    fn kind(&self) -> CacheKind {
        CacheKind::State
    }

    fn pool(&mut self) -> &mut BlockPool {
        &mut self.checkpoints
    }

    fn add_updates(&mut self, batch: &mut Batch) {
        batch.state_updates.append(&mut self.updates);
    }

    fn first_needed(&self, blocks: usize) -> usize {
        blocks - 1
    }

    fn contains(&self, block: NamedBlock) -> bool {
        self.checkpoints.find(block.name, block.tokens).is_some()
    }

    fn share(&mut self, own: &mut Holdings, block: NamedBlock, blocks: usize) {
        if block.index + 1 == blocks {
            let (checkpoint, _) = self.checkpoints.share(block.name, block.tokens).expect("it was found");
            own.state.restores.replace(checkpoint).inspect(|earlier| self.checkpoints.release(*earlier));
        }
    }

    fn chunk_end(&self, own: &Holdings, progress: Progress) -> usize {
        let mut ahead = progress.computed / BLOCK_TOKENS + 1..=progress.length / BLOCK_TOKENS;
        let takes_part = own.published.is_some() && self.checkpoints.total() > 0;
        ahead
            .find(|blocks| takes_part && wants_checkpoint(own, *blocks, progress))
            .map_or(usize::MAX, |blocks| blocks * BLOCK_TOKENS)
    }

    fn reserve(&mut self, Holdings { state, .. }: &mut Holdings, progress: Progress, batch: &mut Batch) {
        let Progress { computed, scheduled, drafts, .. } = progress;
        let slot = *state
            .slot
            .get_or_insert_with(|| self.free_slots.pop().expect("there is one for each running sequence"));
        self.add_updates(batch);
        if let Some(checkpoint) = state.restores.take() {
            batch.state_updates.push(StateUpdate::Copy { from: self.slot_of(checkpoint), to: slot });
            self.checkpoints.release(checkpoint);
        }
        let first_draft = batch.state_runs.last().map_or(0, |last| last.first_draft + last.drafts);
        let rows = batch.rows.len()..batch.rows.len() + scheduled;
        batch.state_runs.push(StateRun { slot, rows, is_start: computed == 0, drafts, first_draft });
        (state.position, state.drafts) = (computed + scheduled - drafts, first_draft..first_draft + drafts);
    }

    fn publish(&mut self, own: &mut Holdings, block: NamedBlock, progress: Progress) {
        let blocks = block.index + 1;
        let is_state_there = blocks * BLOCK_TOKENS == progress.computed;
        if !is_state_there || !wants_checkpoint(own, blocks, progress) || self.contains(block) {
            return;
        }
        self.accept_drafts(&mut own.state, progress.computed);
        let is_decoding = progress.computed > progress.prompt;
        if is_decoding {
            own.state.recent.rotate_left(1);
            own.state.recent[1]
                .take()
                .inspect(|(checkpoint, name)| self.checkpoints.discard(*checkpoint, *name));
        }
        let (Some(slot), Some(checkpoint)) = (own.state.slot, self.checkpoints.allocate()) else { return };
        self.updates.push(StateUpdate::Copy { from: slot, to: self.slot_of(checkpoint) });
        let published = self.checkpoints.publish(checkpoint, block.name, block.tokens);
        self.checkpoints.release(checkpoint);
        if is_decoding && !blocks.is_multiple_of(KEPT_WHILE_DECODING) {
            own.state.recent[1] = Some(published);
        }
    }

    /// Draft tokens never changed the state, so there is nothing to roll back.
    fn commit(&mut self, own: &mut Holdings, progress: Progress) {
        self.accept_drafts(&mut own.state, progress.computed);
    }

    fn release(&mut self, own: &mut Holdings) {
        let StateHoldings { slot, restores, .. } = std::mem::take(&mut own.state);
        self.free_slots.extend(slot);
        restores.inspect(|checkpoint| self.checkpoints.release(*checkpoint));
    }
}
