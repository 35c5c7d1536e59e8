// Runs a kernel's thread blocks one after another on the CPU, with a coroutine for each of their threads.
#pragma once

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>

struct Index {
    unsigned x, y;
};
inline Index threadIdx, blockIdx, blockDim, gridDim;

namespace threads {

constexpr unsigned MOST = 1024;
constexpr size_t STACK_BYTES = 64 << 10;

// Makes its members wait for each other.
struct Barrier {
    unsigned arrived;
    unsigned generation;
};

inline jmp_buf scheduler, suspended[MOST];
inline bool has_ended[MOST];
inline Barrier of_block, of_warps[MOST / 32];
inline void (*kernel)(void**);
inline void** arguments;
// Whether any thread has got further in this turn.
inline bool has_moved;

[[gnu::noinline]] inline void yield() {
    if (!_setjmp(suspended[threadIdx.x])) _longjmp(scheduler, 1);
}

[[gnu::noinline]] inline void resume(unsigned thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(suspended[thread], 1);
}

inline void wait_at(Barrier& barrier, unsigned members) {
    const unsigned generation = barrier.generation;
    has_moved = true;
    if (++barrier.arrived == members) barrier = {0, generation + 1};
    while (barrier.generation == generation) yield();
}

inline void serve() {
    for (;;) {
        yield();
        kernel(arguments);
        has_ended[threadIdx.x] = has_moved = true;
    }
}

// Gives a thread its stack. From then on it is switched to with _longjmp, which makes no system call.
[[gnu::noinline]] inline void start(unsigned thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, serve, 0);
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

inline void run_block() {
    for (unsigned thread = 0; thread < blockDim.x; thread++) has_ended[thread] = false;
    for (unsigned running = blockDim.x; running > 0;) {
        has_moved = false;
        for (unsigned thread = 0; thread < blockDim.x; thread++) {
            if (has_ended[thread]) continue;
            resume(thread);
            running -= has_ended[thread];
        }
        if (!has_moved) fputs("a kernel's threads wait for one that has ended\n", stderr), abort();
    }
}

inline void run(void (*entry)(void**), void** its_arguments, Index blocks, unsigned count) {
    for (static unsigned started = 0; started < count; started++) start(started);
    kernel = entry, arguments = its_arguments, gridDim = blocks, blockDim = {count, 1};
    for (blockIdx.y = 0; blockIdx.y < blocks.y; blockIdx.y++) {
        for (blockIdx.x = 0; blockIdx.x < blocks.x; blockIdx.x++) run_block();
    }
}

}  // namespace threads
