// Products of q8_0 weights and f16 activations, summed in f32 on the tensor cores.
//
// The warps of a thread block take every eighth q8_0 block of the same weight rows, and their sums are then added in
// order. The variants differ only in how many rows and tokens a thread block has, so all give the same bits.
#pragma once

constexpr unsigned PRODUCT_WARPS = 8;

struct Product {
    const WeightTile* weights;
    // tokens × `stride`
    float* out;
    unsigned stride;
    // The matrix has so many tiles down and across.
    unsigned tiles;
    unsigned blocks;
    // How many thread blocks share the tokens of each weight row.
    unsigned token_groups;
    // Whether the result is added to `out`.
    unsigned accumulates;
    // Whether the input has only the rows that want logits.
    unsigned is_of_outputs;
};

// A byte under 0x64 is the f16 for 1024 plus that byte, so this needs no conversion instruction.
__device__ inline uint4 dequantize(unsigned first_four, unsigned last_four, Half2 scale) {
    constexpr Half2 OFFSET = 0x64806480;  // 1024 + 128, twice
    auto pair = [&](unsigned bytes, unsigned selector) {
        return multiply_half2(subtract_half2(__byte_perm(bytes, 0x64, selector), OFFSET), scale);
    };
    return {pair(first_four, 0x4140), pair(first_four, 0x4342), pair(last_four, 0x4140), pair(last_four, 0x4342)};
}

// A thread block computes WEIGHT_TILES × 16 outputs for TOKEN_TILES × 8 tokens. Each warp has AHEAD q8_0 blocks of each
// row on their way from memory at once.
template <unsigned WEIGHT_TILES, unsigned TOKEN_TILES, unsigned AHEAD>
__device__ inline void product(const Step& step, const Product& job) {
    constexpr unsigned TOKENS = TOKEN_TILES * TILE_TOKENS;
    const unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4;
    const unsigned first_tile = blockIdx.x / job.token_groups * WEIGHT_TILES;
    const unsigned first_token = blockIdx.x % job.token_groups * TOKENS;
    const unsigned token_count = job.is_of_outputs ? step.batch->output_count : step.batch->row_count;
    if (first_token >= token_count) return;

    // Beyond an edge, the last tile or token is read again, and the result is dropped.
    const WeightTile* weights[WEIGHT_TILES];
    const uint4* inputs[TOKEN_TILES];
#pragma unroll
    for (unsigned w = 0; w < WEIGHT_TILES; w++) {
        weights[w] = job.weights + size_t(min(first_tile + w, job.tiles - 1)) * job.blocks;
    }
#pragma unroll
    for (unsigned i = 0; i < TOKEN_TILES; i++) {
        unsigned token = min(first_token + i * TILE_TOKENS + g, token_count - 1);
        inputs[i] = reinterpret_cast<const uint4*>(step.input + tiled(token, 8 * t, job.blocks * BLOCK_COLUMNS));
    }

    float4 sums[WEIGHT_TILES][TOKEN_TILES] = {};
#pragma unroll 1
    for (unsigned first_block = warp; first_block < job.blocks; first_block += AHEAD * PRODUCT_WARPS) {
        uint4 quants[AHEAD][WEIGHT_TILES], columns[AHEAD][TOKEN_TILES];
        Half2 scales[AHEAD][WEIGHT_TILES];
#pragma unroll
        for (unsigned a = 0; a < AHEAD; a++) {
            // A block beyond the end of the row adds zeros.
            bool is_inside = first_block + a * PRODUCT_WARPS < job.blocks;
            unsigned block = is_inside ? first_block + a * PRODUCT_WARPS : first_block;
#pragma unroll
            for (unsigned w = 0; w < WEIGHT_TILES; w++) {
                quants[a][w] = load_once(&weights[w][block].quants[lane]);
                scales[a][w] = __ldg(&weights[w][block].scales[g]) & (is_inside ? ~0u : 0u);
            }
#pragma unroll
            for (unsigned i = 0; i < TOKEN_TILES; i++) columns[a][i] = __ldg(inputs[i] + block * WARP);
        }
#pragma unroll
        for (unsigned a = 0; a < AHEAD; a++) {
#pragma unroll
            for (unsigned w = 0; w < WEIGHT_TILES; w++) {
                uint4 upper = dequantize(quants[a][w].x, quants[a][w].y, __byte_perm(scales[a][w], 0, 0x1010));
                uint4 lower = dequantize(quants[a][w].z, quants[a][w].w, __byte_perm(scales[a][w], 0, 0x3232));
#pragma unroll
                for (unsigned i = 0; i < TOKEN_TILES; i++) multiply_add(sums[w][i], upper, lower, columns[a][i]);
            }
        }
    }

    // The padding puts the lanes of a warp in different banks.
    __shared__ float of_warps[PRODUCT_WARPS][TOKENS][TILE_ROWS + 4];
#pragma unroll
    for (unsigned w = 0; w < WEIGHT_TILES; w++) {
        if (first_tile + w >= job.tiles) return;
        if (w > 0) __syncthreads();
#pragma unroll
        for (unsigned i = 0; i < TOKEN_TILES; i++) {
            auto* pair = &of_warps[warp][i * TILE_TOKENS + 2 * t];
            pair[0][g] = sums[w][i].x, pair[0][g + 8] = sums[w][i].z;
            pair[1][g] = sums[w][i].y, pair[1][g + 8] = sums[w][i].w;
        }
        __syncthreads();
#pragma unroll 1
        for (unsigned index = threadIdx.x; index < min(TOKENS, token_count - first_token) * TILE_ROWS; index += blockDim.x) {
            unsigned token = index / TILE_ROWS, row = index % TILE_ROWS;
            float sum = 0;
#pragma unroll
            for (unsigned other = 0; other < PRODUCT_WARPS; other++) sum += of_warps[other][token][row];
            float* out = job.out + size_t(first_token + token) * job.stride + (first_tile + w) * TILE_ROWS + row;
            *out = sum * step.input_scales[first_token + token] + (job.accumulates ? *out : 0.0f);
        }
    }
}

#define PRODUCT_KERNEL(name, resident_blocks, ...)                                                        \
    extern "C" __global__ void __launch_bounds__(PRODUCT_WARPS * WARP, resident_blocks) name(Step step, Product job) { \
        product<__VA_ARGS__>(step, job);                                                                  \
    }

// Named by the tokens in a thread block. Few tokens are bound by memory, and many by reading operands from the L2 cache.
PRODUCT_KERNEL(product_8, 2, 1, 1, 8)
PRODUCT_KERNEL(product_16, 2, 2, 2, 4)
PRODUCT_KERNEL(product_32, 2, 2, 4, 2)
PRODUCT_KERNEL(product_64, 1, 4, 8, 1)
