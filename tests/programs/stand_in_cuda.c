// Stands in for libcuda.so.1. Like the real driver it hands out reserved address space,
// lists its allocations on the heap, and gives other functions from cuGetProcAddress than it exports.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define RESERVED (4ul << 30)

struct allocation { char *address; size_t bytes; struct allocation *next; };
static struct allocation *allocations;

static void remember(char *address, size_t bytes) {
    struct allocation *allocation = malloc(sizeof *allocation);
    *allocation = (struct allocation){address, bytes, allocations};
    allocations = allocation;
}

static size_t forget(char *address) {
    struct allocation **link = &allocations;
    while ((*link)->address != address) link = &(*link)->next;
    struct allocation *allocation = *link;
    size_t bytes = allocation->bytes;
    *link = allocation->next;
    free(allocation);
    return bytes;
}

// Its address space is never used again, so a free that is missed looks like a leak.
static char *take_addresses(size_t bytes) {
    static char *unused;
    if (!unused) unused = mmap(NULL, RESERVED, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return (unused += bytes) - bytes;
}

static int allocate(char **address, size_t bytes) {
    if (bytes > RESERVED) return 2;
    return remember(*address = take_addresses(bytes), bytes), 0;
}

static int release(char *address) { return forget(address), 0; }

static int pin(char **address, size_t bytes) {
    *address = mmap(take_addresses(bytes), bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED | MAP_POPULATE, -1, 0);
    return remember(*address, bytes), 0;
}

static int unpin(char *address) { return munmap(address, forget(address)); }

static int find(const char *name, void **function) {
    const char *names[] = {"cuMemAlloc", "cuMemFree", "cuMemAllocHost", "cuMemHostAlloc", "cuMemFreeHost", "cuGetProcAddress"};
    void *functions[] = {allocate, release, pin, pin, unpin, find};
    *function = NULL;
    for (size_t index = 0; index < sizeof names / sizeof *names; index++)
        if (!strcmp(name, names[index])) *function = functions[index];
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **function) { return find(name, function); }
int cuMemAlloc_v2(char **address, size_t bytes) { return allocate(address, bytes); }
int cuMemFree_v2(char *address) { return release(address); }
int cuMemHostAlloc(char **address, size_t bytes) { return pin(address, bytes); }
int cuMemFreeHost(char *address) { return unpin(address); }
int cuCtxGetDevice(int *number) { return *number = 1, 0; }

int cuMemAddressReserve(char **address, size_t bytes) { return *address = take_addresses(bytes), 0; }
int cuMemCreate(size_t *handle) { static size_t count; return *handle = ++count, 0; }
int cuMemMap(void) { return 0; }
int cuMemRelease(void) { return 0; }
int cuMemUnmap(void) { return 0; }
