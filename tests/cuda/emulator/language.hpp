// CUDA's built-in types and functions, and those of the engine's instructions.cuh, as far as its kernels use them.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>

#include "threads.hpp"

#define __device__
#define __global__
#define __launch_bounds__(...)
// One thread block runs at a time.
#define __shared__ static

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
using Half = unsigned short;
using Half2 = unsigned;
using std::min;

inline void __syncthreads() { threads::wait_at(threads::of_block, blockDim.x); }

// Gives what each lane of the warp has passed. A lane can be one exchange ahead of the others, so there are two sets.
template <typename T>
const T* exchange(const T& own) {
    static T passed[threads::MOST / 32][2][32];
    threads::Barrier& barrier = threads::of_warps[threadIdx.x / 32];
    T* lanes = passed[threadIdx.x / 32][barrier.generation % 2];
    lanes[threadIdx.x % 32] = own;
    threads::wait_at(barrier, 32);
    return lanes;
}

inline float __shfl_xor_sync(unsigned, float value, unsigned mask) { return exchange(value)[threadIdx.x % 32 ^ mask]; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
    unsigned result = 0;
    for (unsigned place = 0; place < 4; place++) result |= (bytes >> 8 * (selector >> 4 * place & 7) & 0xff) << 8 * place;
    return result;
}

template <typename T>
T __ldg(const T* address) { return *address; }
inline uint4 load_once(const uint4* address) { return *address; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline float __fdividef(float a, float b) { return a / b; }
// The C library declares these names too.
#define __expf expf
#define sincospif(half_turns, sine, cosine) sincosf((half_turns) * std::numbers::pi, sine, cosine)

inline float to_float(Half half) { return std::bit_cast<_Float16>(half); }
inline Half2 to_half2(float low, float high) { return std::bit_cast<Half>(_Float16(low)) | std::bit_cast<Half>(_Float16(high)) << 16; }
inline Half2 subtract_half2(Half2 a, Half2 b) { return to_half2(to_float(a) - to_float(b), to_float(a >> 16) - to_float(b >> 16)); }
inline Half2 multiply_half2(Half2 a, Half2 b) { return to_half2(to_float(a) * to_float(b), to_float(a >> 16) * to_float(b >> 16)); }

inline void multiply_add(float4& sums, uint4 upper, uint4 lower, uint4 column) {
    struct Operands {
        float upper[8], lower[8], column[8];
    } own;
    for (unsigned index = 0; index < 8; index++) {
        auto element = [&](uint4 words) { return to_float(std::bit_cast<std::array<Half, 8>>(words)[index]); };
        own.upper[index] = element(upper), own.lower[index] = element(lower), own.column[index] = element(column);
    }
    const Operands* lanes = exchange(own);
    const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (unsigned part = 0; part < 4; part++) {
        const Operands &rows = lanes[4 * g + part], &left = lanes[8 * t + part], &right = lanes[8 * t + 4 + part];
        for (unsigned index = 0; index < 8; index++) {
            sums.x += rows.upper[index] * left.column[index], sums.y += rows.upper[index] * right.column[index];
            sums.z += rows.lower[index] * left.column[index], sums.w += rows.lower[index] * right.column[index];
        }
    }
}
