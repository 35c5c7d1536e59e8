// Loops that do nothing but read, or multiply, to measure what the GPU can do at best.
// Each writes its result only if that has one unlikely value, which keeps the compiler from dropping the loop.
#pragma once

// Each thread reads eight times 16 bytes.
extern "C" __global__ void read_memory(uint4* data) {
    const uint4* own = data + size_t(blockIdx.x) * blockDim.x * 8 + threadIdx.x;
    unsigned sum = 0;
#pragma unroll
    for (unsigned index = 0; index < 8; index++) {
        uint4 words = load_once(own + index * blockDim.x);
        sum += words.x + words.y + words.z + words.w;
    }
    if (sum == 1) data->x = sum;
}

// Each warp does eight times `rounds` of `multiply_add`.
extern "C" __global__ void multiply_tiles(uint4* data, unsigned rounds) {
    const uint4 operand = data[threadIdx.x];
    float4 sums[8] = {};
#pragma unroll 1
    for (unsigned round = 0; round < rounds; round++) {
#pragma unroll
        for (float4& sum : sums) multiply_add(sum, operand, operand, operand);
    }
    float total = 0;
#pragma unroll
    for (float4 sum : sums) total += sum.x + sum.y + sum.z + sum.w;
    if (total == -1) data[blockDim.x].x = 1;
}
