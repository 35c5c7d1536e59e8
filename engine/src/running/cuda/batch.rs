//! A batch as the kernels read it: the `Batch` of kernels/layout.cuh, and what follows that.

use super::layout::{NO_OUTPUT, TILE_ROWS, partitions};
use crate::batch::{Batch, Output, Row};
use crate::capacity::{BLOCK_TOKENS, Capacity};

/// The header, a row and an attention task each have so many words.
const RECORD: usize = 4;

/// The most words that [`encode`] writes. `group` is the query heads for each KV head.
pub fn most_words(&Capacity { rows, sequences, longest, .. }: &Capacity, group: usize) -> usize {
    // Each sequence may end with a tile that is not full.
    let tasks = (rows * group / TILE_ROWS + sequences) * partitions(longest);
    RECORD * (1 + rows + tasks) + sequences * longest.div_ceil(BLOCK_TOKENS)
}

/// The part of the buffer that was written, and how many rows want logits.
pub struct Encoded<'a> {
    pub words: &'a [u32],
    pub outputs: usize,
}

pub fn encode<'a>(batch: &Batch, group: usize, words: &'a mut [u32]) -> Encoded<'a> {
    let mut end = RECORD * (1 + batch.rows.len());
    let mut task_count = 0;
    for task in attention_tasks(&batch.rows, group) {
        words[end..][..RECORD].copy_from_slice(&task.map(|field| field as u32));
        (end, task_count) = (end + RECORD, task_count + 1);
    }

    let mut outputs = 0;
    for (row, record) in batch.rows.iter().zip(words[RECORD..].as_chunks_mut::<RECORD>().0) {
        let wants_logits = row.output == Some(Output::Logits);
        let output = if wants_logits { outputs } else { NO_OUTPUT };
        *record = [row.token.0, row.position as u32, (end + row.table.start) as u32, output];
        outputs += u32::from(wants_logits);
    }
    words[..RECORD].copy_from_slice(&[batch.rows.len() as u32, outputs, task_count, 0]);

    let tables = batch.tables();
    words[end..].iter_mut().zip(tables).for_each(|(word, block)| *word = block.0);
    Encoded { words: &words[..end + tables.len()], outputs: outputs as usize }
}

/// Each sequence's queries in tiles, with a task for each partition that a tile's last query reaches.
fn attention_tasks(rows: &[Row], group: usize) -> impl Iterator<Item = [usize; RECORD]> {
    let sequences = rows.chunk_by(|a, b| a.table == b.table).scan(0, move |end, rows| {
        let start = std::mem::replace(end, *end + rows.len() * group);
        Some(start..*end)
    });
    let tiles = sequences.flat_map(|queries| {
        queries.clone().step_by(TILE_ROWS).map(move |first| first..queries.end.min(first + TILE_ROWS))
    });
    tiles.flat_map(move |tile| {
        let last_position = rows[(tile.end - 1) / group].position;
        (0..partitions(last_position + 1))
            .map(move |partition| [tile.start, tile.len(), partition, last_position])
    })
}
