// An unmodified program on CUDA's runtime, which allocates in the way that its first argument names.
// Each block is freed, unless the second is "lose" or "keep".
#include <unistd.h>

#include <cstdlib>
#include <string>
#include <vector>

constexpr size_t BYTES = 3 << 20;
std::vector<void*> kept;

__attribute__((noinline)) void handle_request(const std::string& kind, const std::string& fate) {
    void* block = nullptr;
    size_t pitch;
    if (kind == "plain" || kind == "reset") cudaMalloc(&block, BYTES);  // plain
    if (kind == "pool") cudaMallocAsync(&block, BYTES, cudaStreamPerThread);  // pool
    if (kind == "rows") cudaMallocPitch(&block, &pitch, 4000, BYTES / 4096);  // rows
    if (kind == "pinned") cudaMallocHost(&block, BYTES);  // pinned
    if (cudaMemsetAsync(block, 1, BYTES, cudaStreamPerThread) || cudaDeviceSynchronize()) abort();
    if (fate == "keep") kept.push_back(block);
    if (fate == "free") kind == "pool" ? cudaFreeAsync(block, cudaStreamPerThread) : kind == "pinned" ? cudaFreeHost(block) : cudaFree(block);
}

int main(int, char** arguments) {
    for (int request = 1; request <= 400; request++) {
        handle_request(arguments[1], arguments[2]);
        if (arguments[1] == std::string("reset") && request % 20 == 0) cudaDeviceReset();
        usleep(20'000);
    }
}
