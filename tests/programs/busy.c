// A busy program that checks its own work, and aborts if any of it is wrong. It answers each byte on standard
// input once all its threads have made progress. With an argument it has one thread, which only computes.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : abort())

typedef double lanes __attribute__((vector_size(64)));
static _Atomic(char *) passed[256];

// Its sums stay in the widest registers that the processor has.
static void compute(void) {
    lanes sum = {0}, step = {1, 2, 3, 4, 5, 6, 7, 8};
    for (int i = 0; i < 2000000; i++) sum += step;
    for (int i = 0; i < 8; i++) CHECK(sum[i] == 2000000.0 * (i + 1));
}

// Blocks go from thread to thread, and outlive any visit.
static void pass_blocks(void) {
    for (int i = 0; i < 256; i++) {
        int size = 16 + rand() % 3000;
        char *block = realloc(i % 2 ? strdup("x") : calloc(1, 8), size);
        block[size - 1] = 0;
        char *old = atomic_exchange(&passed[rand() % 256], memset(block, 'a', size - 1));
        CHECK(!old || old[strspn(old, "a")] == 0);
        free(old);
    }
}

static void *use_a_library(void *unused) {
    void *library = dlopen("libm.so.6", RTLD_LAZY), *pages = mmap(0, 8192, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(library && dlclose(library) == 0 && munmap(pages, 8192) == 0);
    return unused;
}

static void start_a_thread(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, use_a_library, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

static void start_a_child(void) {
    int status, child = fork();
    if (child == 0) _exit(strdup("x") == NULL);
    CHECK(waitpid(child, &status, 0) == child && status == 0 && usleep(20000) == 0);
}

static void (*const jobs[])(void) = {compute, pass_blocks, pass_blocks, start_a_thread, start_a_child};
enum { JOBS = sizeof jobs / sizeof *jobs };
static _Atomic long done[JOBS];

static void *work(void *job) {
    for (;; done[(long)job]++) {
        jobs[(long)job]();
        CHECK(usleep(500) == 0);
    }
}

int main(int argc, char **argv) {
    while (argc > 1) compute();
    // If it is static, this brings in a second glibc for good.
    CHECK(dlopen("libresolv.so.2", RTLD_LAZY));
    pthread_t thread;
    for (long job = 0; job < JOBS; job++) pthread_create(&thread, NULL, work, (void *)job);
    for (char byte; read(0, &byte, 1) == 1; CHECK(write(1, &byte, 1) == 1))
        for (int job = 0; job < JOBS; job++)
            for (long before = done[job]; done[job] == before;) usleep(1000);
    return 0;
}
