// Stands in for libnvidia-ml.so.1, with one device. The file that GPU_STATE names holds a process's id and the
// bytes that it has there. An id of 0 is not listed, as in a container.
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7 };
struct memory { unsigned version; unsigned long long total, reserved, free, used; };
struct process { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; };

static struct process state(void) {
    struct process process = {0};
    FILE *file = fopen(getenv("GPU_STATE"), "r");
    if (file && (fscanf(file, "%u %llu", &process.pid, &process.used), fclose(file))) abort();
    return process;
}

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 1, SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) { return *device = state, SUCCESS; }

int nvmlDeviceGetMemoryInfo_v2(void *device, struct memory *memory) {
    memory->used = (500 << 20) + state().used;
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, struct process *processes) {
    struct process process = state();
    unsigned room = *count;
    *count = process.pid != 0;
    if (room < *count) return INSUFFICIENT_SIZE;
    if (*count) *processes = process;
    return SUCCESS;
}
