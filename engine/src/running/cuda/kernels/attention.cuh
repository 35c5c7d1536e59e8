// Paged grouped-query attention. The query heads that share a KV head are rows of one tile, so its history is read once.
//
// Which warp of which partition takes a token depends only on the token's position, and their results are merged in
// order. So a query gets the same bits in a prompt chunk of any size as it does in decoding.
#pragma once

constexpr unsigned ATTENTION_WARPS = 4;
// The tokens that a warp takes at a time.
constexpr unsigned CHUNK_TOKENS = 32;
// The score of a token that a query may not see. It is finite, so that the difference of two is 0.
constexpr float MASKED = -1e30f;

struct Attention {
    KvCache cache;
    // What turns a dot product into a score, as a power of 2.
    float scale;
};

// One query's softmax over the tokens so far. Four lanes share it, each with its own part of the total.
struct RunningSoftmax {
    float top = MASKED;
    float total = 0;

    // Takes this lane's dot products with the chunk from `start` on. Gives their weights, and by what the weights so far
    // have shrunk.
    __device__ uint4 add(float (&scores)[8], unsigned start, unsigned position, float scale, float& shrink) {
        float new_top = top;
#pragma unroll
        for (unsigned index = 0; index < 8; index++) {
            unsigned token = start + index / 2 * 8 + threadIdx.x % 4 * 2 + index % 2;
            scores[index] = token <= position ? scores[index] * scale : MASKED;
            new_top = fmaxf(new_top, scores[index]);
        }
        new_top = fmaxf(new_top, __shfl_xor_sync(ALL_LANES, new_top, 1));
        new_top = fmaxf(new_top, __shfl_xor_sync(ALL_LANES, new_top, 2));
        shrink = exp2f(top - new_top);
        top = new_top;
        total *= shrink;
#pragma unroll
        for (float& score : scores) {
            score = score > MASKED ? exp2f(score - top) : 0.0f;
            total += score;
        }
        return {to_half2(scores[0], scores[1]), to_half2(scores[2], scores[3]), to_half2(scores[4], scores[5]),
                to_half2(scores[6], scores[7])};
    }

    // The top score, and the total of all four lanes.
    __device__ float2 finish() const {
        float of_two = total + __shfl_xor_sync(ALL_LANES, total, 1);
        return {top, of_two + __shfl_xor_sync(ALL_LANES, of_two, 2)};
    }
};

// A query's place among those of all rows and heads.
__device__ inline size_t query_index(const Step& step, unsigned kv_head, unsigned query) {
    unsigned group = step.heads / step.kv_heads;
    return size_t(query / group) * step.heads + kv_head * group + query % group;
}

template <unsigned HEAD_DIM>
__device__ inline void attend_to_partition(const Step& step, const Attention& job, AttentionTask task, unsigned kv_head) {
    constexpr unsigned KEY_BLOCKS = HEAD_DIM / BLOCK_COLUMNS, VALUE_TILES = HEAD_DIM / 8;
    const unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4;
    const unsigned group = step.heads / step.kv_heads;
    const unsigned* table = step.batch->table(step.batch->rows()[task.first_query / group]);

    // This lane's part of rows g and g + 8 of the tile. Rows beyond the task's repeat its last.
    uint4 queries[2][KEY_BLOCKS];
    unsigned positions[2];
#pragma unroll
    for (unsigned half = 0; half < 2; half++) {
        unsigned query = task.first_query + min(g + 8 * half, task.queries - 1);
        positions[half] = step.batch->rows()[query / group].position;
        auto* source = reinterpret_cast<const uint4*>(step.queries + query_index(step, kv_head, query) * HEAD_DIM);
#pragma unroll
        for (unsigned block = 0; block < KEY_BLOCKS; block++) queries[half][block] = source[4 * block + t];
    }

    RunningSoftmax softmax[2];
    float4 sums[VALUE_TILES] = {};
#pragma unroll 1
    for (unsigned start = task.partition * SEGMENT_TOKENS + warp * CHUNK_TOKENS; start <= task.last_position;) {
        size_t block_start = KvCache::block_start(step, kv_head, table[start / BLOCK_TOKENS]);
        auto* keys = reinterpret_cast<const uint4*>(job.cache.keys + block_start + tiled(start % BLOCK_TOKENS, 0, HEAD_DIM));
        auto* values =
            reinterpret_cast<const uint4*>(job.cache.values + block_start + tiled(0, start % BLOCK_TOKENS, BLOCK_TOKENS));

        float scores[2][8];
#pragma unroll
        for (unsigned eight = 0; eight < CHUNK_TOKENS / 8; eight++) {
            float4 dots = {};
#pragma unroll
            for (unsigned block = 0; block < KEY_BLOCKS; block++) {
                uint4 key = load_once(keys + (eight * KEY_BLOCKS + block) * WARP + lane);
                multiply_add(dots, queries[0][block], queries[1][block], key);
            }
            scores[0][2 * eight] = dots.x, scores[0][2 * eight + 1] = dots.y;
            scores[1][2 * eight] = dots.z, scores[1][2 * eight + 1] = dots.w;
        }
        float shrink[2];
        uint4 upper = softmax[0].add(scores[0], start, positions[0], job.scale, shrink[0]);
        uint4 lower = softmax[1].add(scores[1], start, positions[1], job.scale, shrink[1]);
#pragma unroll
        for (unsigned tile = 0; tile < VALUE_TILES; tile++) {
            float4& sum = sums[tile];
            sum = {sum.x * shrink[0], sum.y * shrink[0], sum.z * shrink[1], sum.w * shrink[1]};
            multiply_add(sum, upper, lower, load_once(values + tile * (BLOCK_TOKENS / BLOCK_COLUMNS) * WARP + lane));
        }

        start += ATTENTION_WARPS * CHUNK_TOKENS;
        bool has_left_segment = start % SEGMENT_TOKENS < ATTENTION_WARPS * CHUNK_TOKENS;
        if (has_left_segment) start += (PARTITIONS - 1) * SEGMENT_TOKENS;
    }

    // The padding puts the lanes of a warp in different banks.
    __shared__ float sums_of_warps[ATTENTION_WARPS][TILE_ROWS][HEAD_DIM + 8];
    __shared__ float2 softmax_of_warps[ATTENTION_WARPS][TILE_ROWS];
#pragma unroll
    for (unsigned half = 0; half < 2; half++) {
        float2 finished = softmax[half].finish();
        if (t == 0) softmax_of_warps[warp][g + 8 * half] = finished;
#pragma unroll
        for (unsigned tile = 0; tile < VALUE_TILES; tile++) {
            float* pair = &sums_of_warps[warp][g + 8 * half][8 * tile + 2 * t];
            pair[0] = half ? sums[tile].z : sums[tile].x;
            pair[1] = half ? sums[tile].w : sums[tile].y;
        }
    }
    __syncthreads();
#pragma unroll 1
    for (unsigned row = warp; row < task.queries; row += ATTENTION_WARPS) {
        float top = MASKED, total = 0, merged[HEAD_DIM / WARP] = {};
#pragma unroll
        for (unsigned other = 0; other < ATTENTION_WARPS; other++) top = fmaxf(top, softmax_of_warps[other][row].x);
#pragma unroll
        for (unsigned other = 0; other < ATTENTION_WARPS; other++) {
            float weight = exp2f(softmax_of_warps[other][row].x - top);
            total += weight * softmax_of_warps[other][row].y;
#pragma unroll
            for (unsigned i = 0; i < HEAD_DIM / WARP; i++) merged[i] += weight * sums_of_warps[other][row][i * WARP + lane];
        }
        size_t partial = query_index(step, kv_head, task.first_query + row) * step.partitions + task.partition;
#pragma unroll
        for (unsigned i = 0; i < HEAD_DIM / WARP; i++) step.partial_values[partial * HEAD_DIM + i * WARP + lane] = merged[i];
        if (lane == 0) step.partial_softmax[partial] = {top, total};
    }
    __syncthreads();
}

template <unsigned HEAD_DIM>
__device__ inline void attend(const Step& step, const Attention& job) {
    const unsigned tasks = step.batch->task_count;
#pragma unroll 1
    for (unsigned index = blockIdx.x; index < tasks * step.kv_heads; index += gridDim.x) {
        attend_to_partition<HEAD_DIM>(step, job, step.batch->tasks()[index % tasks], index / tasks);
    }
}

#define ATTENTION_KERNEL(name, head_dim)                                                                   \
    extern "C" __global__ void __launch_bounds__(ATTENTION_WARPS * WARP, 2) name(Step step, Attention job) { \
        attend<head_dim>(step, job);                                                                       \
    }

// Named by the head size.
ATTENTION_KERNEL(attend_32, 32)
ATTENTION_KERNEL(attend_64, 64)
ATTENTION_KERNEL(attend_128, 128)
