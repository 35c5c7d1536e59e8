// Programs that a careless tracer would harm. Each prints "finished" and exits with 0 once its input has ended.
#define _GNU_SOURCE
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : abort())

#ifdef OWN_MALLOC
static _Alignas(16) char heap[1 << 28], *top = heap;
void *malloc(size_t size) { return (top += (size + 15) / 16 * 16) - (size + 15) / 16 * 16; }
void free(void *block) { CHECK(!block || ((char *)block >= heap && (char *)block < top)); }
#endif

static void *volatile sink;
// It is in C23, and the shim has it even where glibc does not.
__attribute__((weak)) void free_sized(void *, size_t);

// A stack with nothing below it.
static stack_t small_stack(size_t size) {
    char *pages = mmap(0, (64 << 10) + size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(mprotect(pages + (64 << 10), size, PROT_READ | PROT_WRITE) == 0);
    return (stack_t){.ss_sp = pages + (64 << 10), .ss_size = size};
}

static void lose_a_block(int unused) {
    volatile char own_use[1024] = {0};
    sink = malloc(200 + own_use[0]);  // lost
}

static ucontext_t scheduler, coroutine;
static void lose_blocks(void) {
    for (;;) lose_a_block(0), swapcontext(&coroutine, &scheduler);
}

static void on_a_coroutine(void) {
    if (!coroutine.uc_stack.ss_size) {
        getcontext(&coroutine);
        coroutine.uc_stack = small_stack(4 << 10);
        makecontext(&coroutine, lose_blocks, 0);
    }
    swapcontext(&scheduler, &coroutine);
}

static void in_a_handler(void) {
    static stack_t stack;
    if (!stack.ss_size) {
        stack = small_stack(8 << 10);
        CHECK(sigaltstack(&stack, 0) == 0);
        sigaction(SIGUSR1, &(struct sigaction){.sa_handler = lose_a_block, .sa_flags = SA_ONSTACK}, 0);
    }
    raise(SIGUSR1);
}

// A child's calls go straight to the C library, as its parent's did before any attach.
static void fork_a_child(void) {
    static void *(*own_malloc)(size_t);
    if (!own_malloc) own_malloc = malloc;
    int status, child = fork();
    if (child == 0) _exit(own_malloc != malloc || !strdup("x"));
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void forbid_memfd(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_memfd_create, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules}));
}

int main(int count, char **arguments) {
    const char *way = arguments[1];
    if (!strcmp(way, "seccomp")) forbid_memfd();
    // With so many pages to copy, most of its time is spent inside `fork`.
    if (!strcmp(way, "slow-forks")) {
        char *pages = mmap(0, 128 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        madvise(pages, 128 << 20, MADV_NOHUGEPAGE), memset(pages, 1, 128 << 20);
    }
    if (!strcmp(way, "limit")) CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){512 << 20, 512 << 20}) == 0);
    int least_steps = strcmp(way, "slow-forks") ? 1500 : 1;
    for (int step = 0; step < least_steps || poll(&(struct pollfd){0, POLLIN}, 1, 0) == 0; step++) {
        if (!strcmp(way, "coroutine")) on_a_coroutine();
        else if (!strcmp(way, "handler")) in_a_handler();
        else if (strstr(way, "forks")) fork_a_child();
        else if (!strcmp(way, "limit")) CHECK(sink = malloc(400 << 20)), free(sink), lose_a_block(0);
        else if (!strcmp(way, "sized")) free_sized(malloc(1000 + step), 1000 + step);
        else free(sink = strdup(way));
        if (step == 0) puts("started"), fflush(stdout);
        usleep(1000);
    }
    puts("finished");
}
