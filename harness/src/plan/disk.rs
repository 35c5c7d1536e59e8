//! What the prefix cache's tier on disk holds.

use plateau_engine::BLOCK_TOKENS;
use serde::Serialize;

use super::question::Question;
use crate::units::{count, size};

#[derive(Serialize)]
pub(super) struct DiskPlan {
    disk_bytes: u64,
    bytes_per_token: u64,
    /// 0 unless the model has recurrent layers.
    bytes_per_checkpoint: u64,
    /// How many prompts of the load's length it has room for, if they share nothing.
    prompts: u64,
}

impl DiskPlan {
    pub fn new(Question { outline, draft, load, options, .. }: &Question) -> Option<Self> {
        let disk_bytes = options.disk_cache.as_ref()?.size.0;
        let (token, checkpoint) = options.disk_bytes(&outline.blueprint.config);
        let bytes_per_token =
            token.0 + draft.as_ref().map_or(0, |draft| options.disk_bytes(&draft.config).0.0);
        // A prompt leaves a checkpoint at its last block, and 1, 4, 16, … blocks before that.
        let blocks = (load.prompt_len / BLOCK_TOKENS).max(1) as u64;
        let checkpoints = 2 + u64::from(blocks.ilog(4));
        let prompt_bytes = blocks * BLOCK_TOKENS as u64 * bytes_per_token + checkpoints * checkpoint.0;
        Some(Self {
            disk_bytes,
            bytes_per_token,
            bytes_per_checkpoint: checkpoint.0,
            prompts: disk_bytes / prompt_bytes,
        })
    }

    pub fn to_text(&self) -> String {
        let states = match self.bytes_per_checkpoint {
            0 => String::new(),
            bytes => format!(" and {} for each checkpoint of the recurrent states", size(bytes)),
        };
        let [disk, token] = [self.disk_bytes, self.bytes_per_token].map(size);
        format!(
            "A disk cache of {disk} holds {} of this length, at {token} for each token{states}.\n",
            count(self.prompts, "prompt")
        )
    }
}
