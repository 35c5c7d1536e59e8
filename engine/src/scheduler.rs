//! Decides which tokens of which sequences make up the next batch. It never sees a tensor.
//!
//! Requests start in the order they came. Blocks are taken as a sequence grows, so one that might be
//! long does not keep others out. If the pool runs dry, the youngest gives its blocks back and waits.

use std::collections::LinkedList;

use crate::RequestId;
use crate::batch::Batch;
use crate::blocks::{BLOCK_TOKENS, BlockPool};
use crate::options::Capacity;
use crate::sequence::Sequence;

pub(crate) struct Scheduler {
    /// Oldest first; the first `running` hold blocks. A list, since a vector would keep the capacity of
    /// the longest queue there has been.
    sequences: LinkedList<Sequence>,
    running: usize,
    pub pool: BlockPool,
    capacity: Capacity,
    prefill_first: bool,
    pub preemptions: u64,
}

impl Scheduler {
    pub fn new(pool: BlockPool, capacity: Capacity, prefill_first: bool) -> Self {
        Self { sequences: LinkedList::new(), running: 0, pool, capacity, prefill_first, preemptions: 0 }
    }

    pub fn running(&self) -> usize {
        self.running
    }

    pub fn waiting(&self) -> usize {
        self.sequences.len() - self.running
    }

    pub fn add(&mut self, sequence: Sequence) {
        self.sequences.push_back(sequence);
    }

    pub fn cancel(&mut self, id: RequestId) -> bool {
        self.remove_first(|sequence| sequence.id == id)
    }

    /// Fills `batch`, and returns how many of its rows are decoding sequences'.
    pub fn schedule(&mut self, batch: &mut Batch) -> usize {
        self.grow();
        self.admit();

        let running = || self.sequences.iter().take(self.running);
        let hold = self.prefill_first && !running().all(Sequence::is_decoding);
        let decoding = running().filter(|sequence| sequence.is_decoding() && !hold).count();
        let (mut rows, mut outputs) = (self.capacity.rows - decoding, self.capacity.outputs - decoding);
        batch.clear();
        for sequence in self.sequences.iter_mut().take(self.running) {
            if sequence.is_decoding() {
                sequence.scheduled = usize::from(!hold);
            } else {
                sequence.skip_cached(&mut self.pool);
                let silent = sequence.next_output - sequence.computed;
                sequence.scheduled = sequence.pending().min(rows).min(silent + outputs);
                rows -= sequence.scheduled;
                outputs -= sequence.outputs().len();
            }
            if sequence.scheduled > 0 {
                let (start, end) = (sequence.computed, sequence.computed + sequence.scheduled);
                let blocks = &sequence.blocks[..end.div_ceil(BLOCK_TOKENS)];
                batch.push(&sequence.tokens[start..end], start, sequence.outputs().len(), blocks);
            }
        }
        decoding
    }

    /// Lets `consume` take each running sequence's outputs, in the batch's order, and retires those that end.
    pub fn complete(&mut self, mut consume: impl FnMut(&mut Sequence)) {
        let mut finished = 0;
        for sequence in self.sequences.iter_mut().take(self.running) {
            consume(sequence);
            sequence.computed += std::mem::take(&mut sequence.scheduled);
            sequence.next_output = sequence.next_output.max(sequence.computed);
            sequence.publish(&mut self.pool);
            finished += usize::from(sequence.finished);
        }
        for _ in 0..finished {
            self.remove_first(|sequence| sequence.finished);
        }
    }

    /// Finds a place for each running sequence's newest token.
    fn grow(&mut self) {
        while !self.sequences.iter_mut().take(self.running).all(|sequence| sequence.reserve(&mut self.pool)) {
            self.running -= 1;
            self.preemptions += 1;
            self.sequences.iter_mut().nth(self.running).expect("it was running").release(&mut self.pool);
        }
    }

    fn admit(&mut self) {
        for sequence in self.sequences.iter_mut().take(self.capacity.sequences).skip(self.running) {
            sequence.skip_cached(&mut self.pool);
            if !sequence.reserve(&mut self.pool) {
                return sequence.release(&mut self.pool);
            }
            self.running += 1;
        }
    }

    fn remove_first(&mut self, wanted: impl Fn(&Sequence) -> bool) -> bool {
        let Some(mut sequence) = self.sequences.extract_if(|sequence| wanted(sequence)).next() else {
            return false;
        };
        self.running -= usize::from(!sequence.blocks.is_empty());
        sequence.release(&mut self.pool);
        true
    }
}
