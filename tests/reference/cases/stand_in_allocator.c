// Preloaded into PyTorch, this puts every CPU tensor in one reserve that malloc knows nothing of, and reports each to
// the real libc10 as the CUDA caching allocator does. The reserve is resident from the start, so the host's memory stays level.
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define RESERVED (256ul << 20)
#define UNIT 512
#define FIRST_GPU 1

void report(void *, int64_t, size_t, size_t, uint16_t) __asm__("_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE");
void *allocate(size_t) __asm__("_ZN3c109alloc_cpuEm");
void release(void *) __asm__("_ZN3c108free_cpuEPv");

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char *reserve;
static size_t allocated;
// All of these count in units. Unit 0 is never given out, and ends the list of free blocks of each length.
static uint32_t unused = 1, length_at[RESERVED / UNIT], first_free[RESERVED / UNIT], next_free[RESERVED / UNIT];

void *allocate(size_t bytes) {
    if (!bytes) return NULL;
    pthread_mutex_lock(&lock);
    if (!reserve)
        reserve = (char *)syscall(SYS_mmap, NULL, RESERVED, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    size_t length = (bytes + UNIT - 1) / UNIT, start = first_free[length];
    if (start) first_free[length] = next_free[start];
    else start = unused, unused += length;
    if (unused > RESERVED / UNIT) abort();
    length_at[start] = length;
    report(reserve + start * UNIT, length * UNIT, allocated += length * UNIT, RESERVED, FIRST_GPU);
    pthread_mutex_unlock(&lock);
    return reserve + start * UNIT;
}

void release(void *block) {
    if (!block) return;
    pthread_mutex_lock(&lock);
    size_t start = ((char *)block - reserve) / UNIT, length = length_at[start];
    report(block, -(int64_t)(length * UNIT), allocated -= length * UNIT, RESERVED, FIRST_GPU);
    next_free[start] = first_free[length], first_free[length] = start;
    pthread_mutex_unlock(&lock);
}
