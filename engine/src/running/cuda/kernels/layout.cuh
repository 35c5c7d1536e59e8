// How data lies in the GPU's memory. ../layout.rs has the same constants and structures for the host.
#pragma once

constexpr unsigned WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

// The columns of a q8_0 block, which are also the depth of one `multiply_add`.
constexpr unsigned BLOCK_COLUMNS = 32;
// The rows of the two operands of a `multiply_add`.
constexpr unsigned TILE_ROWS = 16;
constexpr unsigned TILE_TOKENS = 8;

// Tokens in a block of the KV cache.
constexpr unsigned BLOCK_TOKENS = 64;
// A sequence's history is cut into segments, which are dealt out in turn to so many partitions.
constexpr unsigned SEGMENT_TOKENS = 512;
constexpr unsigned PARTITIONS = 16;

// One q8_0 block of each of 16 rows, in the order that a warp loads them.
struct WeightTile {
    // Lane 4g + t has columns 8t to 8t + 7 of row g and then of row g + 8, each as its value plus 128.
    uint4 quants[WARP];
    // Those of rows g and g + 8.
    Half2 scales[TILE_ROWS / 2];
};

struct BatchRow {
    unsigned token;
    unsigned position;
    // Where its sequence's table of KV blocks begins, in words from the start of the batch.
    unsigned table;
    // Its row of the logits, or NO_OUTPUT.
    unsigned output;
};
constexpr unsigned NO_OUTPUT = 0xffffffff;

// Up to 16 queries of one sequence, and one partition of its history. It is carried out for each KV head.
struct AttentionTask {
    // A KV head's queries are numbered by row, and then by query head.
    unsigned first_query;
    unsigned queries;
    unsigned partition;
    // The position of the last query.
    unsigned last_position;
};

// What changes from step to step. Kernels read it from memory, so that a captured graph serves any batch that fits.
// The rows follow it, then the attention tasks, then the tables.
struct Batch {
    unsigned row_count;
    unsigned output_count;
    unsigned task_count;
    unsigned padding;

    __device__ const BatchRow* rows() const { return reinterpret_cast<const BatchRow*>(this + 1); }
    __device__ const AttentionTask* tasks() const { return reinterpret_cast<const AttentionTask*>(rows() + row_count); }
    __device__ const unsigned* table(BatchRow row) const { return reinterpret_cast<const unsigned*>(this) + row.table; }
};

// The buffers and sizes that every kernel is given.
struct Step {
    const Batch* batch;
    // rows × dim
    float* residual;
    // rows × the outputs of the last product: queries, keys and values, or the gate and the up projection
    float* projected;
    // The next product's input, tiled, and what each of its rows has been divided by.
    Half* input;
    float* input_scales;
    // rows × rotated pairs: a cosine and a sine
    float2* rotations;
    // rows × heads × head size
    Half* queries;
    // rows × heads × partitions: a weighted sum of values, and the top score and total weight that go with it
    float* partial_values;
    float2* partial_softmax;
    unsigned dim;
    unsigned ffn_dim;
    unsigned heads;
    unsigned kv_heads;
    unsigned head_dim;
    unsigned rotated_pairs;
    // The most partitions that a sequence can reach.
    unsigned partitions;
    unsigned kv_blocks;
};

// One layer's cache: KV heads × blocks, each a tiled matrix. A block of keys has a row for each token. A block of values
// has a row for each dimension, and its tokens in the order of `value_column`.
struct KvCache {
    Half* keys;
    Half* values;

    __device__ static size_t block_start(const Step& step, unsigned kv_head, unsigned block) {
        return (size_t(kv_head) * step.kv_blocks + block) * BLOCK_TOKENS * step.head_dim;
    }
};

// Where an element is in a matrix of tiles of 8 × 32, so that a warp loads an operand from 512 adjacent bytes.
__device__ inline size_t tiled(unsigned row, unsigned column, unsigned width) {
    size_t tile = size_t(row / TILE_TOKENS) * (width / BLOCK_COLUMNS) + column / BLOCK_COLUMNS;
    return (tile * TILE_TOKENS + row % TILE_TOKENS) * BLOCK_COLUMNS + column % BLOCK_COLUMNS;
}

// Of each 32 tokens, lane t computes the scores of 2t and 2t + 1 in every eight. Their values are made its eight columns,
// so that scores become the next operand without leaving their registers.
__device__ inline unsigned value_column(unsigned token) {
    return token / 32 * 32 + token % 8 / 2 * 8 + token % 32 / 8 * 2 + token % 2;
}
