// What is done to each row between the products. A row has one thread block, whose size depends only on the model.
#pragma once

constexpr float LARGEST_HALF = 65504;

// Combines a value of each thread, and gives all of them the result. 0 must leave a value as it is.
template <typename Combine>
__device__ inline float reduce_block(float value, Combine combine) {
    __shared__ float of_warps[WARP];
    auto reduce_warp = [&](float value) {
#pragma unroll
        for (unsigned distance = 1; distance < WARP; distance *= 2) {
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
        }
        return value;
    };
    const unsigned lane = threadIdx.x % WARP;
    value = reduce_warp(value);
    if (lane == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    return reduce_warp(lane < blockDim.x / WARP ? of_warps[lane] : 0.0f);
}

// Makes `row` of the next product's input `factor` times the values that `four_at(column)` gives.
// The row is scaled to the range of f16, which some models' activations exceed.
template <typename FourAt>
__device__ inline void write_input(const Step& step, unsigned row, unsigned width, float factor, FourAt four_at) {
    float largest = 1e-30f;
#pragma unroll 1
    for (unsigned column = 4 * threadIdx.x; column < width; column += 4 * blockDim.x) {
        float4 four = four_at(column);
        largest = fmaxf(largest, fmaxf(fmaxf(fabsf(four.x), fabsf(four.y)), fmaxf(fabsf(four.z), fabsf(four.w))));
    }
    largest = reduce_block(largest, [](float a, float b) { return fmaxf(a, b); });
    const float gain = LARGEST_HALF / 2 / largest;
#pragma unroll 1
    for (unsigned column = 4 * threadIdx.x; column < width; column += 4 * blockDim.x) {
        float4 four = four_at(column);
        *reinterpret_cast<uint2*>(step.input + tiled(row, column, width)) = {to_half2(four.x * gain, four.y * gain),
                                                                             to_half2(four.z * gain, four.w * gain)};
    }
    if (threadIdx.x == 0) step.input_scales[row] = factor / gain;
}

__device__ inline float4 load_four(const float* address) { return *reinterpret_cast<const float4*>(address); }

struct Embedding {
    const WeightTile* weights;
    // For each rotated pair, its turns from one position to the next.
    const double* turns;
    // What rotated queries and keys are multiplied by.
    float gain;
};

// Looks the row's token up, and computes the rotary angles that every layer will use.
extern "C" __global__ void embed(Step step, Embedding job) {
    if (blockIdx.x >= step.batch->row_count) return;
    const BatchRow row = step.batch->rows()[blockIdx.x];
    const WeightTile* tiles = job.weights + size_t(row.token / TILE_ROWS) * (step.dim / BLOCK_COLUMNS);
    const unsigned g = row.token % 8, half = row.token % TILE_ROWS / 8;
#pragma unroll 1
    for (unsigned column = threadIdx.x; column < step.dim; column += blockDim.x) {
        const WeightTile& tile = tiles[column / BLOCK_COLUMNS];
        auto* quants = reinterpret_cast<const unsigned char*>(&tile.quants[4 * g + column % BLOCK_COLUMNS / 8]);
        float scale = to_float(tile.scales[g] >> 16 * half);
        step.residual[size_t(blockIdx.x) * step.dim + column] = (quants[8 * half + column % 8] - 128) * scale;
    }
#pragma unroll 1
    for (unsigned pair = threadIdx.x; pair < step.rotated_pairs; pair += blockDim.x) {
        // Whole turns are dropped in f64. In f32 an angle loses three digits by position 100,000.
        double turns = row.position * job.turns[pair];
        float sine, cosine;
        sincospif(2 * (turns - rint(turns)), &sine, &cosine);
        step.rotations[blockIdx.x * step.rotated_pairs + pair] = {cosine * job.gain, sine * job.gain};
    }
}

struct Norm {
    const float* weights;
    float epsilon;
    // Whether only the rows that want logits are kept.
    unsigned is_of_outputs;
};

// The RMS norm of the residual stream, as the next product's input.
extern "C" __global__ void normalize(Step step, Norm job) {
    if (blockIdx.x >= step.batch->row_count) return;
    const unsigned input_row = job.is_of_outputs ? step.batch->rows()[blockIdx.x].output : blockIdx.x;
    if (input_row == NO_OUTPUT) return;
    const float* residual = step.residual + size_t(blockIdx.x) * step.dim;
    float squares = 0;
#pragma unroll 1
    for (unsigned column = 4 * threadIdx.x; column < step.dim; column += 4 * blockDim.x) {
        float4 four = load_four(residual + column);
        squares += four.x * four.x + four.y * four.y + four.z * four.z + four.w * four.w;
    }
    squares = reduce_block(squares, [](float a, float b) { return a + b; });
    write_input(step, input_row, step.dim, rsqrtf(squares / step.dim + job.epsilon), [&](unsigned column) {
        float4 four = load_four(residual + column), weight = load_four(job.weights + column);
        return float4{four.x * weight.x, four.y * weight.y, four.z * weight.z, four.w * weight.w};
    });
}

// Rotates the row's queries and keys, and puts its keys and values into the cache.
extern "C" __global__ void rotate_and_store(Step step, KvCache cache) {
    if (blockIdx.x >= step.batch->row_count) return;
    const BatchRow row = step.batch->rows()[blockIdx.x];
    const unsigned block = step.batch->table(row)[row.position / BLOCK_TOKENS], token = row.position % BLOCK_TOKENS;
    const unsigned first_value_head = step.heads + step.kv_heads, width = (first_value_head + step.kv_heads) * step.head_dim;
    const unsigned column = 2 * (blockIdx.y * blockDim.x + threadIdx.x);
    if (column >= width) return;

    const unsigned head = column / step.head_dim, dimension = column % step.head_dim;
    float2 two = *reinterpret_cast<const float2*>(step.projected + size_t(blockIdx.x) * width + column);
    if (head < first_value_head && dimension / 2 < step.rotated_pairs) {
        float2 turn = step.rotations[blockIdx.x * step.rotated_pairs + dimension / 2];
        two = {two.x * turn.x - two.y * turn.y, two.x * turn.y + two.y * turn.x};
    }
    // The next request to use this block multiplies what it has not overwritten by 0, so all of it must be finite.
    auto finite = [](float value) { return fminf(fmaxf(value, -LARGEST_HALF), LARGEST_HALF); };
    const Half2 pair = to_half2(finite(two.x), finite(two.y));
    if (head < step.heads) {
        *reinterpret_cast<Half2*>(step.queries + size_t(blockIdx.x) * step.heads * step.head_dim + column) = pair;
    } else if (head < first_value_head) {
        Half* keys = cache.keys + KvCache::block_start(step, head - step.heads, block);
        *reinterpret_cast<Half2*>(keys + tiled(token, dimension, step.head_dim)) = pair;
    } else {
        Half* values = cache.values + KvCache::block_start(step, head - first_value_head, block);
        values[tiled(dimension, value_column(token), BLOCK_TOKENS)] = pair;
        values[tiled(dimension + 1, value_column(token), BLOCK_TOKENS)] = pair >> 16;
    }
}

// Merges the partitions of each head's attention, as the next product's input.
extern "C" __global__ void merge_attention(Step step) {
    if (blockIdx.x >= step.batch->row_count) return;
    const unsigned partitions = min(step.batch->rows()[blockIdx.x].position / SEGMENT_TOKENS + 1, PARTITIONS);
    write_input(step, blockIdx.x, step.heads * step.head_dim, 1.0f, [&](unsigned column) {
        const size_t first = (size_t(blockIdx.x) * step.heads + column / step.head_dim) * step.partitions;
        float top = MASKED, total = 0;
        float4 sum = {};
        for (unsigned index = 0; index < partitions; index++) top = fmaxf(top, step.partial_softmax[first + index].x);
        for (unsigned index = 0; index < partitions; index++) {
            float2 softmax = step.partial_softmax[first + index];
            float4 part = load_four(step.partial_values + (first + index) * step.head_dim + column % step.head_dim);
            float weight = exp2f(softmax.x - top);
            total += weight * softmax.y;
            sum = {sum.x + weight * part.x, sum.y + weight * part.y, sum.z + weight * part.z, sum.w + weight * part.w};
        }
        const float share = 1 / total;
        return float4{sum.x * share, sum.y * share, sum.z * share, sum.w * share};
    });
}

// SiLU of the gate times the up projection, as the next product's input.
extern "C" __global__ void activate(Step step) {
    if (blockIdx.x >= step.batch->row_count) return;
    const float* gates = step.projected + size_t(blockIdx.x) * 2 * step.ffn_dim;
    auto gated = [](float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; };
    write_input(step, blockIdx.x, step.ffn_dim, 1.0f, [&](unsigned column) {
        float4 gate = load_four(gates + column), up = load_four(gates + step.ffn_dim + column);
        return float4{gated(gate.x, up.x), gated(gate.y, up.y), gated(gate.z, up.z), gated(gate.w, up.w)};
    });
}
