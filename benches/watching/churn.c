// Two threads that each keep replacing blocks of up to 1 KiB. Each block is filled, and summed before it is freed.
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

enum { THREADS = 2, LIVE = 1024, STEPS = 20000000 };

static void *work(void *seed) {
    uint64_t random = (uintptr_t)seed, sum = 0, *live[LIVE] = {0};
    for (int step = 0; step < STEPS; step++) {
        random = random * 6364136223846793005u + 1442695040888963407u;
        uint64_t **place = &live[random >> 54], words = 2 + (random >> 40) % 127;
        for (uint64_t word = 1; *place && word < **place; word++) sum = sum * 31 + (*place)[word];
        free(*place);
        *place = malloc(words * sizeof(uint64_t));
        for (uint64_t word = 0; word < words; word++) (*place)[word] = word ? sum + word : words;
    }
    return (void *)sum;
}

int main(void) {
    pthread_t threads[THREADS];
    for (uintptr_t index = 0; index < THREADS; index++) pthread_create(&threads[index], NULL, work, (void *)index);
    for (int index = 0; index < THREADS; index++) pthread_join(threads[index], NULL);
}
