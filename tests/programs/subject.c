// A program with one fault, named by its first argument. A second argument makes it run by the clock,
// without marks.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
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

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

// Loses RATE bytes in each round, or in each second.
static void lose_at_rate(int by_clock) {
    static double last;
    double now = seconds(), passed = by_clock && last ? now - last : !by_clock;
    last = now;
    size_t bytes = atof(getenv("RATE")) * passed;
    if (bytes) touched(bytes);
}

static void write_mebibyte(int fd) {
    static char bytes[1 << 20];
    if (write(fd, bytes, sizeof bytes) != sizeof bytes) abort();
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
        list = node;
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
    } else if (!strcmp(fault, "shared")) {
        static char *shared;
        if (!shared) shared = mmap(NULL, 1ul << 30, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        memset(shared + (round << 20), 1, 1 << 20);
    } else if (!strcmp(fault, "memfd")) {
        static int memfd;
        write_mebibyte(memfd ? memfd : (memfd = memfd_create("log", 0)));
    } else if (!strcmp(fault, "files")) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%d", getenv("FOLDER"), round);
        int fd = open(path, O_CREAT | O_WRONLY, 0600);
        write_mebibyte(fd);
        close(fd);
    } else if (!strcmp(fault, "reserved")) {
        if (round == 2) sink = mmap(NULL, 1ul << 29, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    } else if (!strcmp(fault, "deepbind")) {
        void (*take)(void *) = dlsym(dlopen(getenv("LIBRARY"), RTLD_NOW | RTLD_DEEPBIND), "free_and_lose");
        take(strdup("from the program"));
    } else if (!strcmp(fault, "thread")) {
        pthread_create(threads, NULL, sleep_for_ever, NULL);
    } else if (!strcmp(fault, "zombie")) {
        if (fork() == 0) _exit(0);
    } else if (!strcmp(fault, "fragment")) {
        fragment();
    } else if (!strcmp(fault, "holes")) {
        // Each block is too large for the holes before it, and a small one that stays pins it.
        size_t size = 50000 + 300 * round;
        void *large = touched(size);
        sink = realloc(touched(size), 16);
        free(large);
    } else if (!strcmp(fault, "fork")) {
        for (int i = 0; i < 4; i++) pthread_create(&threads[i], NULL, fork_and_wait, NULL);
        for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    } else if (!strcmp(fault, "crash") && round == 5) {
        fputs("last words\n", stderr);
        raise(SIGSEGV);
    }
}

// For a copy of this file that is built as a library.
void free_and_lose(void *block) {
    free(block);
    touched(1 << 20);
}

int main(int argc, char **argv) {
    for (int round = 0; round < (argc > 2 ? 200 : 12); round++) {
        one_round(argv[1], round);
        if (getenv("RATE")) lose_at_rate(argc > 2);
        if (argc > 2) usleep(10000);
        else if (plateau_round) plateau_round();
    }
    return 0;
}
