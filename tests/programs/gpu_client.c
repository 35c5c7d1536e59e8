// A client of CUDA's driver. Its arguments are how it finds the driver's functions, and what it does with its blocks.
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

typedef int Allocate(char **, size_t), Release(char *), Find(const char *, void *, int, long, void *);
__attribute__((weak)) Allocate cuMemAlloc_v2;
__attribute__((weak)) Release cuMemFree_v2;
__attribute__((weak)) void plateau_round(void);

char *kept[32];

int main(int count, char **arguments) {
    Allocate *allocate = cuMemAlloc_v2;
    Release *release = cuMemFree_v2;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!strcmp(arguments[1], "dlsym")) {
        allocate = dlsym(driver, "cuMemAlloc_v2"), release = dlsym(driver, "cuMemFree_v2");
    } else if (!strcmp(arguments[1], "runtime")) {
        Find *find = dlsym(driver, "cuGetProcAddress_v2");
        find("cuGetProcAddress", &find, 12000, 0, NULL);
        find("cuMemAlloc", &allocate, 3020, 0, NULL), find("cuMemFree", &release, 3020, 0, NULL);
    }
    // The look-ups of a program are its own: the next after it is the first preloaded library, and an error is told.
    assert(dlsym(RTLD_NEXT, "plateau_round") == plateau_round);
    assert(!dlsym(driver, "cuMemAllocManaged") && strstr(dlerror(), "cuMemAllocManaged"));

    for (int round = 0; round < 32; round++) {
        char *block = NULL;
        assert(allocate(&block, 1ul << 40) == 2);
        allocate(&block, 3 << 20);  // the block
        if (!strcmp(arguments[2], "free") || (!strcmp(arguments[2], "lose-at-first") && round >= 12)) release(block);
        if (!strcmp(arguments[2], "keep")) kept[round] = block;
        plateau_round();
    }
}
