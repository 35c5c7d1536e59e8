// A program with one fault, named by its first argument. A second argument makes it run by the clock,
// without marks.
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

void plateau_round(void) __attribute__((weak));

struct node {
    struct node *next;
    char text[200];
};
static struct node *list;
static void *volatile sink;

static void *touched(size_t size) { return sink = memset(malloc(size), 1, size); }

static void *sleep_for_ever(void *unused) {
    for (;;) pause();
    return unused;
}

static void *fork_and_wait(void *unused) {
    for (int i = 0; i < 5; i++) {
        void *block = touched(1000);
        pid_t child = fork();
        free(block);
        if (child == 0) _exit(touched(5000) == NULL);
        int status;
        if (waitpid(child, &status, 0) != child || status != 0) abort();
    }
    return unused;
}

static void map_and_unmap(int unused) {
    munmap(mmap(0, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096);
}

// Frees all but a few small blocks, which pin the top of glibc's heap.
static void fragment(void) {
    enum { COUNT = 1000 };
    static void *pins[COUNT];
    void *large[COUNT];
    for (int i = 0; i < COUNT; i++) {
        large[i] = touched(40000);
        if (!pins[i]) pins[i] = touched(16);
    }
    for (int i = 0; i < COUNT; i++) free(large[i]);
}

static void one_round(const char *fault, int round) {
    pthread_t threads[4];
    free(touched(100000));
    if (!strcmp(fault, "malloc")) {
        sink = malloc(3000);
    } else if (!strcmp(fault, "large")) {
        touched(1 << 20);
    } else if (!strcmp(fault, "list")) {
        struct node *node = calloc(1, sizeof *node);
        node->next = list;
        sink = list = node;
    } else if (!strcmp(fault, "mmap")) {
        memset(mmap(NULL, 65536, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1, 65536);
    } else if (!strcmp(fault, "pages")) {
        for (int i = 0; i < 20000; i++) sink = mmap(0, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    } else if (!strcmp(fault, "signals")) {
        signal(SIGALRM, map_and_unmap);
        ualarm(200, 200);
        for (int i = 0; i < 50000; i++) free(touched(64));
        ualarm(0, 0);
    } else if (!strcmp(fault, "sbrk")) {
        memset(sbrk(1 << 20), 1, 1 << 20);
    } else if (!strcmp(fault, "arena")) {
        static char *arena;
        if (!arena) arena = mmap(NULL, 1ul << 44, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        mprotect(arena + (round << 22), 1 << 22, PROT_READ | PROT_WRITE);
        memset(arena + (round << 22), 1, 1 << 22);
    } else if (!strcmp(fault, "thread")) {
        pthread_create(threads, NULL, sleep_for_ever, NULL);
    } else if (!strcmp(fault, "zombie")) {
        if (fork() == 0) _exit(0);
    } else if (!strcmp(fault, "fragment")) {
        fragment();
    } else if (!strcmp(fault, "fork")) {
        for (int i = 0; i < 4; i++) pthread_create(&threads[i], NULL, fork_and_wait, NULL);
        for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    } else if (!strcmp(fault, "crash") && round == 5) {
        fputs("last words\n", stderr);
        raise(SIGSEGV);
    }
}

int main(int argc, char **argv) {
    for (int round = 0; round < (argc > 2 ? 200 : 12); round++) {
        one_round(argv[1], round);
        if (argc > 2) usleep(10000);
        else if (plateau_round) plateau_round();
    }
    return 0;
}
