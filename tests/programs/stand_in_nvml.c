// Stands in for libnvidia-ml.so.1, with one device. The file that GPU_STATE names holds a process's id and the
// bytes that it has there. An id of 0 is not listed, as in a container. GPU_QUIRKS has a letter for each way in which
// real drivers differ.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, INSUFFICIENT_SIZE = 7 };
enum { NO_TOTAL = 't', UNDER_MPS = 'm', LIST_FAILS = 'f', LISTS_A_STRANGER = 's' };
struct memory { unsigned version; unsigned long long total, reserved, free, used; };
struct process { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; };

static int has(char quirk) { return getenv("GPU_QUIRKS") && strchr(getenv("GPU_QUIRKS"), quirk); }

static struct process state(void) {
    struct process process = {0};
    FILE *file = fopen(getenv("GPU_STATE"), "r");
    if (file && (fscanf(file, "%u %llu", &process.pid, &process.used), fclose(file))) abort();
    return process;
}

static int list(struct process process, unsigned *count, struct process *processes) {
    unsigned room = *count;
    *count = process.pid != 0;
    if (room < *count) return INSUFFICIENT_SIZE;
    if (*count) *processes = process;
    return SUCCESS;
}

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 1, SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) { return *device = state, SUCCESS; }

int nvmlDeviceGetMemoryInfo_v2(void *device, struct memory *memory) {
    memory->used = (500 << 20) + state().used;
    return has(NO_TOTAL) ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, struct process *processes) {
    return has(LIST_FAILS) ? NO_PERMISSION : list(has(UNDER_MPS) ? (struct process){0} : state(), count, processes);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(void *device, unsigned *count, struct process *processes) {
    return list(has(UNDER_MPS) ? state() : (struct process){0}, count, processes);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(void *device, unsigned *count, struct process *processes) {
    return list((struct process){has(LISTS_A_STRANGER), 1 << 20}, count, processes);
}
