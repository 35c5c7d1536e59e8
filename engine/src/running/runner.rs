//! What stands between the scheduler and the arithmetic: a batch goes in, and logits or hidden states come out.

use plateau_models::Model;

use super::profile::{Profiler, Span};
use crate::batch::Batch;
use crate::capacity::{BlockId, CacheKind};
use crate::error::Result;
use crate::kernels::{Kernels, Rows};
use crate::pooling::HiddenState;

/// What fills the buffers. A dry run has none.
pub(crate) type Loading<'a> = (&'a Model, &'a mut Kernels);

/// Takes the hidden states that a batch asked for, in the order of its rows.
pub(crate) type TakeStates<'a> = &'a mut dyn FnMut(&mut dyn Iterator<Item = HiddenState<'_>>);

/// The parts of start-up, each reported when it is complete.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Weights,
    KvCache,
    Scratch,
    /// Only a GPU has these two: the step is captured as a graph for each size of batch, and each graph is run once.
    GraphCapture,
    GraphReplay,
}

/// Caches whose entries can be copied out and back in.
pub(crate) trait HostCaches {
    /// 0 for a kind that the model lacks.
    fn entry_bytes(&self, kind: CacheKind) -> usize;

    /// Visits the pieces of an entry, always in the same order.
    fn visit(&mut self, kind: CacheKind, entry: BlockId, visit: &mut dyn FnMut(&mut [u8]));
}

/// A model's weights, KV cache and activations on one device.
pub(crate) trait Runner: Send + Sync {
    /// Ends start-up, once the engine has all its buffers.
    fn prepare(&mut self, _reached: &mut dyn FnMut(Stage)) -> Result<()> {
        Ok(())
    }

    /// Adds the batch to the KV cache and computes its outputs, without allocating. It may remove rows from `batch`.
    fn run(&mut self, batch: &mut Batch, kernels: &mut Kernels, take_states: TakeStates);

    /// Does only a batch's updates of the recurrent states.
    fn update_states(&mut self, _batch: &mut Batch, _kernels: &mut Kernels) {}

    /// `None` if its caches are not in the host's memory.
    fn caches(&mut self) -> Option<&mut dyn HostCaches> {
        None
    }

    /// A row for each row of the last batch that asked for logits.
    fn logits(&self) -> &Rows;

    fn profiler(&mut self) -> &mut Profiler;

    /// What the profiler has of the last step.
    fn spans(&self) -> &[Span];
}
