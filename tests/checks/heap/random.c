/* 1,000 buffers of random sizes, each the operand of an all-to-all, which every rank frees in an order of its own.
 * NCCL_CHECK_MODE=DEBUG_GLOBAL and the simulator both compare the ranks' offsets. With an argument, rank 1 uses a wrong
 * one, which shows that they do. */
#include "job.h"

enum { BUFFERS = 1000, MOST_LIVE = 24 };

typedef struct { char *ptr; size_t block; int number; } Live;

static unsigned next(uint64_t *seed) { return (*seed = *seed * 6364136223846793005u + 1442695040888963407u) >> 33; }

static unsigned char value(int number, int from, int to) { return (unsigned char)(number * 31 + from * 7 + to); }

/* Any buffer that was placed over this one would have changed it. */
static void check_and_free(Live live, unsigned how) {
    unsigned char *host = fetch(live.ptr + ranks * live.block, ranks * live.block);
    for (size_t at = 0; at < ranks * live.block; at++) CHECK(host[at] == value(live.number, at / live.block, rank));
    free(host);
    OK(cuMemsetD8Async((CUdeviceptr)live.ptr, 0xee, 2 * ranks * live.block, stream));
    OK(how % 4 ? dunnage_free_async(live.ptr, stream) : dunnage_free(live.ptr));
}

int main(int argc, char **argv) {
    (void)argv;
    begin_job();
    uint64_t shared = 1, own = 2 + rank;
    Live live[MOST_LIVE];
    int count = 0;
    for (int number = 0; number < BUFFERS; number++) {
        size_t block = (16 + next(&shared) % 16) * 16;
        block <<= number % 64 ? next(&shared) % 9 : 12 + next(&shared) % 4;
        Live *made = &live[count++];
        /* Only one rank asks for enough. */
        OK(dunnage_heap_alloc(heap, rank == number % ranks ? 2 * ranks * block + 256 : next(&own) % block, (void **)&made->ptr));
        made->block = block, made->number = number;
        for (int to = 0; to < ranks; to++)
            OK(cuMemsetD8Async((CUdeviceptr)(made->ptr + to * block), value(number, rank, to), block, stream));
        char *received = made->ptr + ranks * block + (argc > 1 && rank == 1 ? 256 : 0);
        OK(ncclAlltoAll(made->ptr, received, block, ncclChar, comm, stream));
        while (count == MOST_LIVE || (count > 0 && next(&own) % 5 < 2)) {
            Live *chosen = &live[next(&own) % count];
            check_and_free(*chosen, next(&own));
            *chosen = live[--count];
        }
        if (number % 400 == 399) OK(dunnage_heap_trim(heap, 0));
    }
    dunnage_pool_stats stats = DUNNAGE_INIT(dunnage_pool_stats);
    OK(dunnage_pool_get_stats(pool, &stats));
    while (count > 0) check_and_free(live[--count], next(&own));
    OK(dunnage_heap_trim(heap, 0));
    CHECK(heap_stats().reserved_bytes == 0);
    if (rank == 0) printf("%d buffers were right, in %d chunks\n", BUFFERS, (int)stats.chunks_created);
    end_job();
}
