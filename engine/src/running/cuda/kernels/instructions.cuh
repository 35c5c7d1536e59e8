// The instructions that C++ has no words for. The tests' emulator defines the same functions for a CPU.
#pragma once

// The bits of one f16, and of two.
using Half = unsigned short;
using Half2 = unsigned;

// Rounds to the nearest f16.
__device__ inline Half2 to_half2(float low, float high) {
    Half2 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ inline float to_float(Half half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

__device__ inline Half2 subtract_half2(Half2 a, Half2 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

__device__ inline Half2 multiply_half2(Half2 a, Half2 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// Loads what will not be read again soon, and leaves the L1 cache to what will.
__device__ inline uint4 load_once(const uint4* address) {
    uint4 words;
    asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
        : "l"(address));
    return words;
}

// A whole warp adds the product of a 16 × 32 and a 32 × 8 matrix of f16 to `sums`, on the tensor cores.
//
// Lane 4g + t gives elements 8t to 8t + 7 of rows g (`upper`) and g + 8 (`lower`) of the first, and of column g of the
// second. It gets columns 2t and 2t + 1 of row g in x and y, and of row g + 8 in z and w.
__device__ inline void multiply_add(float4& sums, uint4 upper, uint4 lower, uint4 column) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %8, %5, %9}, {%12, %13}, {%0, %1, %2, %3};\n\t"
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %10, %7, %11}, {%14, %15}, {%0, %1, %2, %3};"
        : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
        : "r"(upper.x), "r"(upper.y), "r"(upper.z), "r"(upper.w),
          "r"(lower.x), "r"(lower.y), "r"(lower.z), "r"(lower.w),
          "r"(column.x), "r"(column.y), "r"(column.z), "r"(column.w));
}
