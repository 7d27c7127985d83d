/* Messages between two ranks of a CUDA-aware MPI, in cuMemAlloc memory and in pool memory. See ../README.md. */
#define _DEFAULT_SOURCE
#include <cuda.h>
#include <dirent.h>
#include <dunnage.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define MIB ((size_t)1 << 20)
#define OK(call) check((int)(call) == 0, #call)

enum { DRIVER, POOL, KINDS, ROUNDS = 11, MESSAGES = 10 };
static const char *const NAMES[KINDS] = {"cuMemAlloc", "pool"};
static int rank;
static dunnage_pool *pool;

static void check(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "rank %d: failed: %s. %s\n", rank, what, dunnage_last_error());
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static char *allocate(int kind, size_t bytes) {
    void *buffer;
    OK(kind == POOL ? dunnage_alloc(pool, bytes, &buffer) : (int)cuMemAlloc((CUdeviceptr *)&buffer, bytes));
    return buffer;
}

static void release(int kind, char *buffer) {
    OK(kind == POOL ? dunnage_free(buffer) : (int)cuMemFree((CUdeviceptr)buffer));
}

static void pass(char *buffer, size_t bytes, int sender) {
    OK(rank == sender ? MPI_Send(buffer, (int)bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD)
                      : MPI_Recv(buffer, (int)bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
}

/* As `pass`, and checks the first, middle and last byte. */
static void pass_and_check(char *buffer, size_t bytes, int round) {
    unsigned char value = (unsigned char)(round % 251 + 1), seen;
    OK(cuMemsetD8((CUdeviceptr)buffer, rank == round % 2 ? value : 0, bytes));
    OK(cuCtxSynchronize());
    pass(buffer, bytes, round % 2);
    for (size_t part = 0; part <= 2; part++) {
        OK(cuMemcpyDtoH(&seen, (CUdeviceptr)buffer + part * (bytes - 1) / 2, 1));
        check(seen == value, "the data is right");
    }
}

static int ascending(const void *a, const void *b) {
    double difference = *(const double *)a - *(const double *)b;
    return (difference > 0) - (difference < 0);
}

static double median(double *samples) {
    qsort(samples, ROUNDS, sizeof *samples, ascending);
    return samples[ROUNDS / 2];
}

static void time_messages(size_t bytes) {
    char *buffers[KINDS];
    double micros[KINDS][ROUNDS], ratios[ROUNDS];
    for (int kind = 0; kind < KINDS; kind++) {
        buffers[kind] = allocate(kind, bytes);
        for (int round = 0; round < 4; round++) pass_and_check(buffers[kind], bytes, round);
    }
    for (int round = 0; round < ROUNDS; round++) {
        for (int turn = 0; turn < KINDS; turn++) {
            int kind = (round + turn) % KINDS;
            /* All go one way. Processes that took turns on one GPU would mostly time its switching between them. */
            double start = MPI_Wtime();
            for (int message = 0; message < MESSAGES; message++) pass(buffers[kind], bytes, 0);
            OK(MPI_Barrier(MPI_COMM_WORLD));
            micros[kind][round] = (MPI_Wtime() - start) * 1e6 / MESSAGES;
        }
        ratios[round] = micros[POOL][round] / micros[DRIVER][round];
    }
    if (rank == 0)
        printf("%2zu MiB: %s %.1f us, %s %.1f us, ratio %.2f\n", bytes / MIB, NAMES[DRIVER], median(micros[DRIVER]),
               NAMES[POOL], median(micros[POOL]), median(ratios));
    for (int kind = 0; kind < KINDS; kind++) release(kind, buffers[kind]);
}

static int descriptors(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

/* Allocates, sends and frees buffers of random sizes. With `gives_back`, each round's memory returns to the driver. */
static void churn(int kind, int gives_back, int rounds) {
    size_t at_start, now, total;
    long most_mib[2] = {0, 0};
    int most_descriptors[2] = {0, 0};
    OK(cuMemGetInfo(&at_start, &total));
    for (int round = 0; round < rounds; round++) {
        size_t bytes = MIB + (size_t)rand() % (63 * MIB);
        char *buffer = allocate(kind, bytes);
        pass_and_check(buffer, bytes, round);
        OK(MPI_Barrier(MPI_COMM_WORLD));
        release(kind, buffer);
        if (gives_back) OK(dunnage_pool_trim(pool, 0));
        /* Under --zero-copy, asking gives idle memory back. */
        if (!gives_back && (round + 1) % (rounds / 2) != 0) continue;
        OK(cuMemGetInfo(&now, &total));
        int half = 2 * round / rounds, open = descriptors();
        long mib = ((long)at_start - (long)now) / (long)MIB;
        if (mib > most_mib[half]) most_mib[half] = mib;
        if (open > most_descriptors[half]) most_descriptors[half] = open;
    }
    if (rank == 0)
        printf("%d rounds, %s%s: at most %ld MiB more and %d descriptors in the first half, %ld and %d in the second\n",
               rounds, NAMES[kind], gives_back ? ", given back" : "", most_mib[0], most_descriptors[0], most_mib[1],
               most_descriptors[1]);
}

int main(int argc, char **argv) {
    int size, rounds = argc > 1 ? atoi(argv[1]) : 1000;
    CUcontext context;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return fputs("no GPU\n", stderr), 1;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    check(size == 2 && (rounds == 0 || rounds >= 10), "there are two ranks, and 0 or at least 10 rounds");
    setvbuf(stdout, NULL, _IOLBF, 0);
    OK(dunnage_pool_create(0, NULL, &pool));
    for (size_t bytes = MIB; bytes <= 64 * MIB; bytes *= 4) time_messages(bytes);
    for (int run = 0; rounds > 0 && run < 2 * KINDS; run++) churn(run / 2, run % 2, rounds);
    return MPI_Finalize();
}
