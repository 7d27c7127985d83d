/* Times NCCL's operations between two threads, and cudaMalloc with cudaFree. It knows nothing of dunnage.
 * Each line of output is: what, kind of memory, bytes in a rank's larger operand, and the median in microseconds. */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <nccl.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define OK(call) ((call) == 0 ? (void)0 : (fprintf(stderr, "line %d: %s failed\n", __LINE__, #call), _Exit(1)))
#define LENGTH(array) (int)(sizeof array / sizeof *array)

enum { RANKS = 2, WARM_UP = 3, MOST_SAMPLES = 201, LARGEST = 256 << 20 };
enum { ALL_TO_ALL, SEND_RECV, ALL_GATHER, BROADCAST, ALL_REDUCE, IN_PLACE, REDUCE_SCATTER, REDUCE, GATHER, SCATTER };

static const char *const NAMES[] = {"all-to-all",          "send-receive",   "all-gather", "broadcast", "all-reduce",
                                    "all-reduce-in-place", "reduce-scatter", "reduce",     "gather",    "scatter"};
static const size_t SIZES[] = {1 << 10, 8 << 10, 64 << 10, 256 << 10, 1 << 20, 8 << 20, 64 << 20, LARGEST};
static ncclUniqueId id;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

/* It spins, as a sleeping thread would start late. */
static void meet(void) {
    static atomic_uint arrivals;
    unsigned all = (atomic_fetch_add(&arrivals, 1) / RANKS + 1) * RANKS;
    while (atomic_load(&arrivals) < all) continue;
}

static int by_value(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static void report(const char *what, const char *memory, size_t bytes, double *samples, int count) {
    qsort(samples, count, sizeof *samples, by_value);
    printf("%s %s %zu %.2f\n", what, memory, bytes, samples[count / 2]);
}

static ncclResult_t enqueue(int what, void *from, void *to, size_t all, int rank, ncclComm_t comm, cudaStream_t stream) {
    size_t one = all / RANKS;
    switch (what) {
    case ALL_TO_ALL: return ncclAlltoAll(from, to, one, ncclFloat, comm, stream);
    case SEND_RECV:
        OK(ncclGroupStart());
        OK(ncclSend(from, all, ncclFloat, 1 - rank, comm, stream));
        OK(ncclRecv(to, all, ncclFloat, 1 - rank, comm, stream));
        return ncclGroupEnd();
    case ALL_GATHER: return ncclAllGather(from, to, one, ncclFloat, comm, stream);
    case BROADCAST: return ncclBroadcast(from, to, all, ncclFloat, 0, comm, stream);
    case ALL_REDUCE: return ncclAllReduce(from, to, all, ncclFloat, ncclSum, comm, stream);
    case IN_PLACE: return ncclAllReduce(to, to, all, ncclFloat, ncclSum, comm, stream);
    case REDUCE_SCATTER: return ncclReduceScatter(from, to, one, ncclFloat, ncclSum, comm, stream);
    case REDUCE: return ncclReduce(from, to, all, ncclFloat, ncclSum, 0, comm, stream);
    case GATHER: return ncclGather(from, to, one, ncclFloat, 0, comm, stream);
    default: return ncclScatter(from, to, one, ncclFloat, 0, comm, stream);
    }
}

/* A sample lasts until both ranks' streams have finished. */
static void time_operations(const char *memory, void *from, void *to, int rank, ncclComm_t comm, cudaStream_t stream) {
    double samples[MOST_SAMPLES];
    for (int what = 0; what < LENGTH(NAMES); what++)
        for (int size = 0; size < LENGTH(SIZES); size++) {
            int count = SIZES[size] > 8 << 20 ? 15 : MOST_SAMPLES;
            for (int sample = -WARM_UP; sample < count; sample++) {
                meet();
                double start = now();
                OK(enqueue(what, from, to, SIZES[size] / sizeof(float), rank, comm, stream));
                OK(cudaStreamSynchronize(stream));
                meet();
                if (sample >= 0) samples[sample] = now() - start;
            }
            if (rank == 0) report(NAMES[what], memory, SIZES[size], samples, count);
        }
}

static void time_allocations(void) {
    double samples[MOST_SAMPLES];
    void *buffer;
    for (int size = 0; size < LENGTH(SIZES); size++) {
        for (int sample = 0; sample < 31; sample++) {
            double start = now();
            OK(cudaMalloc(&buffer, SIZES[size]));
            OK(cudaFree(buffer));
            samples[sample] = now() - start;
        }
        report("allocate-and-free", "cudaMalloc", SIZES[size], samples, 31);
    }
}

/* Keeps this thread on one of the cores that it may use, counted from the last. */
static void pin(int nth) {
    cpu_set_t allowed, one;
    CPU_ZERO(&one);
    OK(sched_getaffinity(0, sizeof allowed, &allowed));
    for (int core = CPU_SETSIZE - 1; core >= 0; core--)
        if (CPU_ISSET(core, &allowed) && nth-- == 0) CPU_SET(core, &one);
    OK(sched_setaffinity(0, sizeof one, &one));
}

static void *run(void *argument) {
    int rank = argument != NULL, devices;
    void *plain[2], *ordered[2], *small;
    cudaStream_t stream;
    ncclComm_t comm;
    OK(cudaGetDeviceCount(&devices));
    OK(cudaSetDevice(rank % devices));
    OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    for (int i = 0; i < 2; i++) {
        OK(cudaMalloc(&plain[i], LARGEST));
        OK(cudaMallocAsync(&ordered[i], LARGEST, stream));
        OK(cudaMemsetAsync(plain[i], 0, LARGEST, stream));
        OK(cudaMemsetAsync(ordered[i], 0, LARGEST, stream));
    }
    /* Programs have small buffers, and the driver's next ones then lie beside them. */
    OK(cudaMalloc(&small, 1));
    OK(ncclCommInitRank(&comm, RANKS, id, rank));
    pin(rank);
    time_operations("cudaMalloc", plain[0], plain[1], rank, comm, stream);
    time_operations("cudaMallocAsync", ordered[0], ordered[1], rank, comm, stream);
    if (rank == 0) time_allocations();
    meet();
    OK(ncclCommDestroy(comm));
    return NULL;
}

int main(void) {
    struct cudaDeviceProp card;
    pthread_t other;
    int devices, version;
    OK(cudaGetDeviceCount(&devices));
    OK(cudaGetDeviceProperties(&card, 0));
    OK(ncclGetVersion(&version));
    printf("# %s, NCCL %d, two threads as ranks on %s\n", card.name, version, devices > 1 ? "two GPUs" : "one GPU");
    OK(ncclGetUniqueId(&id));
    OK(pthread_create(&other, NULL, run, &id));
    run(NULL);
    return pthread_join(other, NULL);
}
