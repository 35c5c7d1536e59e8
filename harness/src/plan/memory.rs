//! What fits. Every size of the engine's comes from a dry run of the code that allocates it.

use plateau_engine::{BLOCK_TOKENS, Benchmark, Footprint, KvType, Options};
use serde::Serialize;

use super::question::Question;

// The rest of the process, fitted to `plateau bench` on Linux x86-64: code and stacks; the tokenizer, with
// what parsing it leaves in the allocator; and the requests.
const PROGRAM_BYTES: u64 = 9_900_000;
const THREAD_BYTES: u64 = 100_000;
const BYTES_PER_VOCABULARY_TOKEN: u64 = 238;
const BYTES_PER_POOL_TOKEN: u64 = 5;
// What `plateau serve` has besides, fitted in the same way: more code, and the vocabulary as grammars need it.
const SERVER_BYTES: u64 = 7_000_000;
const SERVER_BYTES_PER_VOCABULARY_TOKEN: u64 = 175;
// On a GPU: the driver's context with the kernels, which a GPU that is measured has taken already; and the graphs, with the
// rounding of allocations to pages of 2 MiB. On an H100 with driver 580, a context took 518 MiB and both together 532.
const GPU_CONTEXT_BYTES: u64 = 520 << 20;
const GPU_ENGINE_BYTES: u64 = 16 << 20;

#[derive(Serialize)]
pub(crate) struct MemoryPlan {
    pub weights_bytes: u64,
    pub pool_tokens: u64,
    pub kv_type: String,
    /// Keys and values alone. With windows, the figure for a token is the mean over the pool.
    pub kv_bytes: u64,
    pub kv_bytes_per_token: u64,
    /// Their scales, and any padding.
    pub kv_scales_bytes: u64,
    /// Of recurrent layers: one state for each sequence, and the prefix cache's checkpoints.
    pub state_bytes: u64,
    pub scratch_bytes: u64,
    pub runtime_bytes: u64,
    pub peak_bytes: u64,
    /// What `plateau serve` adds to the peak: its own, and the budget of its requests. Neither is on a GPU.
    pub server_bytes: u64,
    pub request_bytes: u64,
    pub reserve_bytes: u64,
    pub room_bytes: u64,
    pub room: String,
    pub left_bytes: i64,
    /// `RLIMIT_MEMLOCK`, if there is one. This engine locks nothing.
    pub memlock_limit_bytes: Option<u64>,
}

impl MemoryPlan {
    /// Whether a tenth of the room stays unused, for the system, for other programs and for the error of this plan.
    pub fn has_headroom(&self) -> bool {
        self.room_bytes.saturating_sub(self.needed_bytes()) >= self.room_bytes / 10
    }

    /// The most that serving takes.
    pub fn needed_bytes(&self) -> u64 {
        (self.peak_bytes + self.server_bytes).saturating_add(self.request_bytes)
    }
}

/// The most that fits of each, with everything else as asked.
#[derive(Serialize)]
pub(super) struct Capacity {
    pub kv_type: String,
    pub pool_tokens: usize,
    pub max_parallel: usize,
    pub max_context: usize,
}

/// The load over several devices of one kind.
#[derive(Serialize)]
pub(super) struct Spread {
    /// A power of two; `None` if no number would do.
    pub devices: Option<u64>,
    /// What this machine's own memory could hold as a second tier of prefix cache.
    pub host_prefix_tokens: Option<u64>,
}

pub(super) struct Sizer<'a> {
    pub question: &'a Question<'a>,
}

/// The largest number up to `limit` that `fits`, or 0.
fn largest(limit: usize, fits: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, limit);
    while low < high {
        let middle = (low + high).div_ceil(2);
        (low, high) = if fits(middle) { (middle, high) } else { (low, middle - 1) };
    }
    low
}

impl Sizer<'_> {
    pub fn plan(&self) -> plateau_engine::Result<MemoryPlan> {
        self.size(&self.question.load.options(self.question.options.clone()))
    }

    fn size(&self, options: &Options) -> plateau_engine::Result<MemoryPlan> {
        let Question { outline, draft, room: (room_bytes, room), reserve_bytes, .. } = self.question;
        let (footprint, config) = (
            Footprint::predict_with_draft(&outline.blueprint, draft.as_ref(), options)?,
            &outline.blueprint.config,
        );
        let weights_bytes =
            if outline.obstacle.is_some() { outline.weight_bytes } else { footprint.weights }.0;
        let pool_tokens = options.pool_tokens.next_multiple_of(BLOCK_TOKENS) as u64;
        let of_draft = draft
            .as_ref()
            .map_or(0, |draft| options.kv_type.for_draft(&draft.config).token_bytes(&draft.config).0);
        let kv_bytes = options.kv_bytes(config)?.0 + of_draft * pool_tokens;
        let state_bytes = options.state_bytes(config)?.0;
        let device = self.question.device;
        let runtime_bytes = if device.is_gpu() {
            GPU_ENGINE_BYTES + if device.measured { 0 } else { GPU_CONTEXT_BYTES }
        } else {
            PROGRAM_BYTES
                + THREAD_BYTES * options.threads as u64
                + BYTES_PER_VOCABULARY_TOKEN
                    * (config.vocab + draft.as_ref().map_or(0, |draft| draft.config.vocab)) as u64
                + BYTES_PER_POOL_TOKEN * pool_tokens
        };
        let peak_bytes = weights_bytes + footprint.kv_cache.0 + footprint.scratch.0 + runtime_bytes;
        let [server_bytes, request_bytes] = match device.is_gpu() {
            true => [0, 0],
            false => [
                SERVER_BYTES + SERVER_BYTES_PER_VOCABULARY_TOKEN * config.vocab as u64,
                self.question.request_bytes,
            ],
        };
        let taken: i128 =
            [peak_bytes, server_bytes, request_bytes, *reserve_bytes].map(i128::from).iter().sum();
        Ok(MemoryPlan {
            weights_bytes,
            pool_tokens,
            kv_type: options.kv_name(),
            kv_bytes,
            kv_bytes_per_token: kv_bytes / pool_tokens,
            kv_scales_bytes: footprint.kv_cache.0 - kv_bytes - state_bytes,
            state_bytes,
            scratch_bytes: footprint.scratch.0,
            runtime_bytes,
            peak_bytes,
            server_bytes,
            request_bytes,
            reserve_bytes: *reserve_bytes,
            room_bytes: *room_bytes,
            room: room.clone(),
            left_bytes: (i128::from(*room_bytes) - taken).clamp(i64::MIN.into(), i64::MAX.into()) as i64,
            memlock_limit_bytes: memlock_limit(),
        })
    }

    pub fn capacity(&self, kv_type: KvType) -> Capacity {
        let (load, base) = (self.question.load, Options { kv_type, ..self.question.options.clone() });
        let fits = |options: Options| self.size(&options).is_ok_and(|plan| plan.left_bytes >= 0);
        let with_blocks =
            |blocks: usize| Options { pool_tokens: blocks * BLOCK_TOKENS, ..load.options(base.clone()) };
        Capacity {
            kv_type: base.kv_name(),
            pool_tokens: BLOCK_TOKENS * largest(1 << 26, |blocks| fits(with_blocks(blocks))),
            max_parallel: largest(1 << 16, |parallel| {
                fits(Benchmark { parallel, ..load }.options(base.clone()))
            }),
            max_context: largest(self.question.outline.blueprint.config.context, |tokens| {
                fits(base.clone().sized_for(load.parallel, tokens))
            }),
        }
    }

    /// Weights and KV are divided among devices. All else is needed on each.
    pub fn spread(&self, plan: &MemoryPlan) -> Option<Spread> {
        let kv_bytes = plan.kv_bytes + plan.kv_scales_bytes;
        let room_each = plan
            .room_bytes
            .saturating_sub(plan.scratch_bytes + plan.runtime_bytes + plan.server_bytes)
            .saturating_sub(plan.request_bytes)
            .saturating_sub(plan.reserve_bytes);
        let is_gpu = self.question.device.is_gpu();
        (is_gpu || plan.left_bytes < 0).then(|| Spread {
            devices: (room_each > 0).then(|| {
                (plan.weights_bytes + kv_bytes + plan.state_bytes).div_ceil(room_each).next_power_of_two()
            }),
            host_prefix_tokens: self
                .question
                .host_bytes
                .filter(|_| is_gpu)
                .map(|bytes| bytes / (kv_bytes / plan.pool_tokens).max(1)),
        })
    }
}

fn memlock_limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is a place for the answer.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}
