// Stands in for libcuda.so.1 and libnvidia-ml.so.1, with one small GPU that runs the engine's kernels from their source.
// It checks their indexing and the host's code where there is no GPU. It says nothing of races, rounding or speed.

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "language.hpp"

#include "../../../engine/src/running/cuda/kernels/kernels.cu"

namespace {

enum Result { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, NOT_FOUND = 500 };
enum Attribute { MULTIPROCESSOR_COUNT = 16, COMPUTE_CAPABILITY_MAJOR = 75 };
constexpr size_t MEMORY_BYTES = size_t(1) << 30, PAGE = 4096;

struct Function {
    std::string_view name;
    void (*call)(void**);
    size_t argument_bytes[2];
};

template <auto KERNEL, typename... Arguments>
constexpr Function describe(std::string_view name, void (*)(Arguments...)) {
    auto call = [](void** addresses) {
        [&]<size_t... I>(std::index_sequence<I...>) {
            KERNEL(*static_cast<Arguments*>(addresses[I])...);
        }(std::index_sequence_for<Arguments...>());
    };
    return {name, call, {sizeof(Arguments)...}};
}

#define FUNCTION(kernel) describe<kernel>(#kernel, kernel)
constexpr Function FUNCTIONS[] = {
    FUNCTION(embed),      FUNCTION(normalize),  FUNCTION(rotate_and_store), FUNCTION(merge_attention), FUNCTION(activate),
    FUNCTION(product_8),  FUNCTION(product_16), FUNCTION(product_32),       FUNCTION(product_64),      FUNCTION(attend_32),
    FUNCTION(attend_64),  FUNCTION(attend_128), FUNCTION(read_memory),      FUNCTION(multiply_tiles),
};

std::mutex gpu;
// The size of each allocation, by its address.
std::map<char*, size_t> allocations;
size_t used_bytes;
thread_local bool has_context;

struct Launch {
    const Function* function;
    Index blocks;
    unsigned threads;
    alignas(16) char arguments[2][128];

    void run() {
        std::lock_guard lock(gpu);
        void* addresses[] = {arguments[0], arguments[1]};
        threads::run(function->call, addresses, blocks, threads);
    }
};
using Graph = std::vector<Launch>;

struct Stream {
    Graph* capturing = nullptr;
};

Result copy(void* to, const void* from, size_t bytes, char* on_gpu) {
    std::lock_guard lock(gpu);
    auto after = allocations.upper_bound(on_gpu);
    if (after == allocations.begin() || on_gpu + bytes > std::prev(after)->first + std::prev(after)->second) return INVALID_VALUE;
    memcpy(to, from, bytes);
    return has_context ? SUCCESS : INVALID_CONTEXT;
}

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

extern "C" {

Result cuInit(unsigned) { return SUCCESS; }
Result cuDriverGetVersion(int* version) { return *version = 12000, SUCCESS; }
Result cuGetErrorString(Result, const char** words) { return *words = "refused by the emulator", SUCCESS; }
Result cuDeviceGetCount(int* count) { return *count = 1, SUCCESS; }
Result cuDeviceGet(int* device, int number) { return *device = number, SUCCESS; }
Result cuDeviceGetName(char* name, int room, int) { return strncpy(name, "an emulated GPU", room), SUCCESS; }
Result cuDeviceGetAttribute(int* value, Attribute attribute, int) {
    return *value = attribute == COMPUTE_CAPABILITY_MAJOR ? 8 : 1, SUCCESS;
}
Result cuDevicePrimaryCtxRetain(void** context, int) { return *context = &gpu, SUCCESS; }
Result cuCtxSetCurrent(void*) { return has_context = true, SUCCESS; }
Result cuModuleLoadData(const void** module, const void* ptx) { return *module = ptx, SUCCESS; }

Result cuModuleGetFunction(const Function** function, void*, const char* name) {
    *function = std::ranges::find(FUNCTIONS, name, &Function::name);
    return *function == std::end(FUNCTIONS) ? NOT_FOUND : SUCCESS;
}

Result cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = MEMORY_BYTES - used_bytes, *total = MEMORY_BYTES, SUCCESS; }

// The memory is full of NaNs, and ends at a page that cannot be touched.
Result cuMemAlloc_v2(char** address, size_t bytes) {
    std::lock_guard lock(gpu);
    if (bytes > MEMORY_BYTES - used_bytes) return OUT_OF_MEMORY;
    const size_t pages = round_up(bytes, PAGE);
    char* start = static_cast<char*>(mmap(nullptr, pages + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(start + pages, PAGE, PROT_NONE);
    memset(start, 0xff, pages);
    *address = start + pages - round_up(bytes, 16);
    allocations[*address] = bytes, used_bytes += bytes;
    return SUCCESS;
}

Result cuMemFree_v2(char* address) {
    std::lock_guard lock(gpu);
    const size_t bytes = allocations.extract(address).mapped();
    used_bytes -= bytes;
    munmap(address - reinterpret_cast<size_t>(address) % PAGE, round_up(bytes, PAGE) + PAGE);
    return SUCCESS;
}

Result cuMemHostRegister_v2(void*, size_t, unsigned) { return SUCCESS; }
Result cuMemHostUnregister(void*) { return SUCCESS; }
Result cuMemsetD8Async(char* address, unsigned char value, size_t bytes, Stream*) { return memset(address, value, bytes), SUCCESS; }
Result cuMemcpyHtoDAsync_v2(char* to, const void* from, size_t bytes, Stream*) { return copy(to, from, bytes, to); }
Result cuMemcpyDtoHAsync_v2(void* to, char* from, size_t bytes, Stream*) { return copy(to, from, bytes, from); }

Result cuStreamCreate(Stream** stream, unsigned) { return *stream = new Stream, SUCCESS; }
Result cuStreamDestroy_v2(Stream* stream) { return delete stream, SUCCESS; }
Result cuStreamSynchronize(Stream*) { return SUCCESS; }
Result cuStreamBeginCapture_v2(Stream* stream, int) { return stream->capturing = new Graph, SUCCESS; }
Result cuStreamEndCapture(Stream* stream, Graph** graph) { return *graph = stream->capturing, stream->capturing = nullptr, SUCCESS; }
Result cuGraphInstantiateWithFlags(Graph** runnable, Graph* graph, unsigned long long) { return *runnable = new Graph(*graph), SUCCESS; }
Result cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
Result cuGraphExecDestroy(Graph* graph) { return delete graph, SUCCESS; }
Result cuGraphLaunch(Graph* graph, Stream*) { return std::ranges::for_each(*graph, &Launch::run), SUCCESS; }

Result cuLaunchKernel(const Function* function, unsigned across, unsigned down, unsigned, unsigned count, unsigned, unsigned,
                      unsigned, Stream* stream, void** arguments, void**) {
    if (across == 0 || down == 0 || down > 65535 || count > threads::MOST) return INVALID_VALUE;
    Launch launch{function, {across, down}, count, {}};
    for (unsigned index = 0; index < 2 && function->argument_bytes[index] > 0; index++) {
        memcpy(launch.arguments[index], arguments[index], function->argument_bytes[index]);
    }
    stream->capturing ? stream->capturing->push_back(launch) : launch.run();
    return SUCCESS;
}

// NVML, which lists the calling process alone.

struct MemoryInfo { unsigned version; unsigned long long total, reserved, free, used; };
struct ProcessInfo { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; };

// In a container, the harness believes a listed id only of a process that has a file of this name open.
int nvmlInit_v2() { return memfd_create("/dev/nvidia0", MFD_CLOEXEC) < 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = 1, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned, void** device) { return *device = &gpu, 0; }
int nvmlDeviceGetMemoryInfo_v2(void*, MemoryInfo* memory) { return memory->used = used_bytes, 0; }

int nvmlDeviceGetComputeRunningProcesses_v3(void*, unsigned* count, ProcessInfo* processes) {
    constexpr int INSUFFICIENT_SIZE = 7;
    if (std::exchange(*count, 1) == 0) return INSUFFICIENT_SIZE;
    return *processes = {unsigned(getpid()), used_bytes, 0, 0}, 0;
}
}
