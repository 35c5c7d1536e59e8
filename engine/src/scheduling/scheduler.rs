//! Decides which tokens of which sequences make up the next batch. It never sees a tensor.
//!
//! Blocks are taken as a sequence grows, so one that might be long does not keep others out. If the pool
//! runs dry, the last to start gives its blocks back and waits. Short prompts overtake long ones, both for
//! blocks and for rows of the batch, but only so far that the long ones never starve.

use std::collections::LinkedList;

use super::cache::Cache;
use super::disk::{DiskCache, VisitEntry};
use super::sequence::{Room, Sequence};
use crate::batch::Batch;
use crate::capacity::Capacity;
use crate::pooling::HiddenState;
use crate::request::RequestId;

/// How many requests that lack blocks can be overtaken. Trying each costs a walk of its cached prefix.
pub const OVERTAKEN: usize = 16;

pub(crate) struct Scheduler {
    /// The first `running` hold blocks, in the order they started. A list, since a vector would keep the
    /// capacity of the longest queue there has been.
    sequences: LinkedList<Sequence>,
    running: usize,
    pub cache: Cache,
    pub disk: Option<DiskCache>,
    pub capacity: Capacity,
    prefill_first: bool,
    pub preemptions: u64,
}

impl Scheduler {
    pub fn new(cache: Cache, disk: Option<DiskCache>, capacity: Capacity, prefill_first: bool) -> Self {
        Self {
            sequences: LinkedList::new(),
            running: 0,
            cache,
            disk,
            capacity,
            prefill_first,
            preemptions: 0,
        }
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

    pub fn find(&mut self, id: RequestId) -> Option<&mut Sequence> {
        self.sequences.iter_mut().find(|sequence| sequence.id == id)
    }

    pub fn cancel(&mut self, id: RequestId) -> bool {
        self.remove_first(|sequence| sequence.id == id)
    }

    /// Moves entries between the pools and the disk cache's buffers.
    pub fn exchange_with_disk(&mut self, visit: VisitEntry) {
        if let Some(disk) = &mut self.disk {
            let restored = self
                .sequences
                .iter()
                .skip(self.running)
                .find(|sequence| Some(sequence.id) == disk.restoring());
            disk.exchange(restored.map(|sequence| &sequence.tokens[..]), &mut self.cache, visit);
        }
    }

    /// Gives each sequence its rows of the next step, and returns how many of them decode.
    pub fn schedule(&mut self) -> usize {
        self.grow();
        self.admit();

        let hold = self.prefill_first && !self.started().all(Sequence::is_decoding);
        let mut decoding = 0;
        for sequence in self.sequences.iter_mut().take(self.running) {
            if sequence.is_decoding() {
                sequence.scheduled = usize::from(!hold && !sequence.is_paused);
                decoding += sequence.scheduled;
            } else {
                sequence.skip_cached(&mut self.cache);
                sequence.chunk_end = self.cache.chunk_end(&sequence.holdings, sequence.progress());
            }
        }
        self.share_among_prompts(Room {
            rows: self.capacity.rows - decoding,
            logits: self.capacity.outputs - decoding,
        });
        decoding
    }

    /// Schedules only the sequences whose guesses are held, on the last batch's logits. False if there are none.
    pub fn resume_held(&mut self) -> bool {
        for sequence in self.sequences.iter_mut().take(self.running).filter(|sequence| sequence.draft.is_held)
        {
            (sequence.scheduled, sequence.first_row) = (sequence.pending(), sequence.first_row + 1);
        }
        self.scheduled().next().is_some()
    }

    pub fn fill(&mut self, batch: &mut Batch) {
        let mut logit_rows = 0;
        for sequence in self.sequences.iter_mut().take(self.running).filter(|sequence| sequence.scheduled > 0)
        {
            sequence.add_to_batch(batch, &mut self.cache);
            (sequence.first_row, logit_rows) = (logit_rows, logit_rows + sequence.logit_rows());
        }
    }

    /// The sequences that have rows in the step, in the batch's order.
    pub fn scheduled(&mut self) -> impl Iterator<Item = &mut Sequence> + Send {
        self.sequences.iter_mut().take(self.running).filter(|sequence| sequence.scheduled > 0)
    }

    /// The sequences that hold blocks, in the batch's order.
    pub fn started(&self) -> impl Iterator<Item = &Sequence> {
        self.sequences.iter().take(self.running)
    }

    fn prompts(&mut self) -> impl Iterator<Item = &mut Sequence> {
        self.sequences.iter_mut().take(self.running).filter(|sequence| !sequence.is_decoding())
    }

    /// The oldest prompt is sure of half of the room, or of all if it cannot be divided. The rest goes to those with the least left.
    fn share_among_prompts(&mut self, mut room: Room) {
        let half = Room { rows: room.rows.div_ceil(2), logits: room.logits.div_ceil(2) };
        let Some(oldest) = self.prompts().next() else { return };
        let half = if oldest.is_indivisible { room } else { half };
        room -= oldest.schedule_within(half);
        let mut served = None;
        while room.rows > 0
            && let Some(shortest) = self.shortest_after(served)
        {
            let sequence = self.prompts().find(|sequence| sequence.id == shortest.1).expect("it is a prompt");
            room -= sequence.schedule_within(room);
            served = Some(shortest);
        }
        self.prompts().for_each(|sequence| room -= sequence.schedule_within(room));
    }

    /// One that trails the oldest is passed over: its next block is about to be in the prefix cache.
    fn shortest_after(&self, served: Option<(usize, RequestId)>) -> Option<(usize, RequestId)> {
        let mut prompts = self.started().filter(|sequence| !sequence.is_decoding());
        let oldest = prompts.next()?;
        let rivals = prompts.filter(|sequence| !sequence.trails(oldest)).chain([oldest]);
        rivals.map(|sequence| (sequence.pending(), sequence.id)).filter(|rank| Some(*rank) > served).min()
    }

    /// Hands the batch's hidden states to the sequences that asked for them.
    pub fn pool_states<'a>(&mut self, mut states: impl Iterator<Item = HiddenState<'a>>) {
        for sequence in self.prompts() {
            let count = sequence.outputs().len();
            if let Some(embedding) = &mut sequence.embedding {
                states.by_ref().take(count).for_each(|state| state.add_to(embedding));
            }
        }
    }

    /// Lets `consume` take each running sequence's outputs, in the batch's order, and retires those that end.
    pub fn complete(&mut self, mut consume: impl FnMut(&mut Sequence)) {
        let mut finished = 0;
        for sequence in self.sequences.iter_mut().take(self.running) {
            consume(sequence);
            sequence.commit(&mut self.cache);
            if let Some(disk) = &mut self.disk {
                disk.offer(&mut sequence.disk, &sequence.holdings, &sequence.tokens, &mut self.cache);
            }
            finished += usize::from(sequence.finished);
        }
        for _ in 0..finished {
            self.remove_first(|sequence| sequence.finished);
        }
    }

    /// Finds a place for each running sequence's newest token.
    fn grow(&mut self) {
        while !self.sequences.iter_mut().take(self.running).all(|sequence| sequence.grow(&mut self.cache)) {
            self.running -= 1;
            self.preemptions += 1;
            self.sequences.iter_mut().nth(self.running).expect("it was running").release(&mut self.cache);
        }
    }

    /// A request that lacks blocks is overtaken only while it waits for older ones anyway. Any may overtake one that waits for the disk.
    fn admit(&mut self) {
        let mut passed = 0;
        while self.running < self.capacity.sequences
            && let Some(sequence) = self.sequences.iter_mut().nth(self.running + passed)
        {
            sequence.skip_cached(&mut self.cache);
            let waits_for_disk =
                self.disk.as_mut().is_some_and(|disk| sequence.waits_for(disk, &mut self.cache));
            if !waits_for_disk && sequence.grow(&mut self.cache) {
                self.start(self.running + passed);
                continue;
            }
            sequence.release(&mut self.cache);
            let (id, is_last_try) = (sequence.id, passed == OVERTAKEN);
            if is_last_try || !waits_for_disk && self.started().all(|other| other.id > id) {
                return;
            }
            passed += 1;
        }
    }

    /// Moves a waiting sequence to the end of those that run. Splicing a list allocates nothing.
    fn start(&mut self, index: usize) {
        let mut chosen = self.sequences.split_off(index);
        let (mut later, mut passed) = (chosen.split_off(1), self.sequences.split_off(self.running));
        for part in [&mut chosen, &mut passed, &mut later] {
            self.sequences.append(part);
        }
        self.running += 1;
    }

    fn remove_first(&mut self, wanted: impl Fn(&Sequence) -> bool) -> bool {
        let Some(mut sequence) = self.sequences.extract_if(|sequence| wanted(sequence)).next() else {
            return false;
        };
        self.running -= usize::from(!sequence.holdings.history.is_empty());
        sequence.release(&mut self.cache);
        true
    }
}
