// Stands in for libcuda.so.1. Like the real driver it hands out reserved address space,
// lists its allocations on the heap, and gives other functions from cuGetProcAddress than it exports.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define RESERVED (1ul << 30)

struct allocation { char *address; struct allocation *next; };
static struct allocation *allocations;

static int allocate(char **address, size_t bytes) {
    static char *unused;
    if (bytes > RESERVED) return 2;
    if (!unused) unused = mmap(NULL, RESERVED, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct allocation *allocation = malloc(sizeof *allocation);
    *allocation = (struct allocation){*address = unused, allocations};
    unused += bytes;
    allocations = allocation;
    return 0;
}

// Its address space is never used again, so a free that is missed looks like a leak.
static int release(char *address) {
    struct allocation **link = &allocations;
    while ((*link)->address != address) link = &(*link)->next;
    struct allocation *allocation = *link;
    *link = allocation->next;
    free(allocation);
    return 0;
}

static int find(const char *name, void **function) {
    *function = !strcmp(name, "cuMemAlloc") ? (void *)allocate : !strcmp(name, "cuMemFree") ? (void *)release : (void *)find;
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **function) { return find(name, function); }
int cuMemAlloc_v2(char **address, size_t bytes) { return allocate(address, bytes); }
int cuMemFree_v2(char *address) { return release(address); }
int cuCtxGetDevice(int *number) { return *number = 1, 0; }
