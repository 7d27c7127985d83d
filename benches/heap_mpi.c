/* An allocation from a warm heap under MPI, beside ncclMemAlloc with a window on two communicators.
 *
 *   mpicc -O2 -Itests/checks/{heap,support} benches/heap_mpi.c $(pkg-config --cflags --libs dunnage) -lnccl -lcuda
 *   mpirun -np 2 ./a.out
 */
#include "job.h"

enum { ROUNDS = 15, STEPS = 200 };

static ncclComm_t comms[2];

/* Each gives the seconds of one allocation. Its free is not timed. */
static double from_heap(size_t bytes) {
    void *ptr;
    double seconds = 0;
    for (int step = 0; step < STEPS; step++) {
        double start = MPI_Wtime();
        OK(dunnage_heap_alloc(heap, bytes, &ptr));
        seconds += MPI_Wtime() - start;
        OK(dunnage_free_async(ptr, stream));
    }
    return seconds / STEPS;
}

static double by_hand(size_t bytes) {
    void *ptr;
    ncclWindow_t windows[2];
    double start = MPI_Wtime();
    OK(ncclMemAlloc(&ptr, bytes));
    for (int side = 0; side < 2; side++)
        OK(ncclCommWindowRegister(comms[side], ptr, bytes, &windows[side], NCCL_WIN_COLL_SYMMETRIC));
    double seconds = MPI_Wtime() - start;
    CHECK(windows[0] && windows[1]);
    for (int side = 0; side < 2; side++) OK(ncclCommWindowDeregister(comms[side], windows[side]));
    OK(ncclMemFree(ptr));
    return seconds;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(void) {
    dunnage_registrar *second;
    char card[128];
    CUdevice device;
    int version;
    begin_job();
    comms[0] = comm;
    OK(ncclCommSplit(comm, 0, rank, &comms[1], NULL));
    OK(dunnage_registrar_nccl(comms[1], NULL, &second));
    OK(dunnage_heap_add_window(heap, second));
    OK(cuCtxGetDevice(&device));
    OK(cuDeviceGetName(card, sizeof card, device));
    OK(ncclGetVersion(&version));
    int is_simulated = strstr(card, "imulat") != NULL, rounds = is_simulated ? 1 : ROUNDS;
    if (rank == 0) printf("µs per allocation on the slowest of %d ranks, medians of %d; %s, NCCL %d\n", ranks, rounds, card, version);

    const size_t sizes[] = {64 << 10, 8 * MIB, 256 * MIB};
    double (*const contenders[])(size_t) = {from_heap, by_hand};
    for (int size = 0; size < 3; size++) {
        /* Round 0 warms the heap, and is left out. */
        double samples[2][1 + ROUNDS];
        for (int round = 0; round <= rounds; round++)
            for (int contender = 0; contender < 2; contender++) {
                OK(MPI_Barrier(MPI_COMM_WORLD));
                double mine = 1e6 * contenders[contender](sizes[size]);
                OK(MPI_Allreduce(&mine, &samples[contender][round], 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD));
            }
        for (int contender = 0; contender < 2; contender++) qsort(samples[contender] + 1, rounds, sizeof(double), ascending);
        double ours = samples[0][1 + rounds / 2], theirs = samples[1][1 + rounds / 2];
        if (rank == 0 && is_simulated) printf("%6zu KiB: the simulator's timings are withheld\n", sizes[size] >> 10);
        else if (rank == 0)
            printf("%6zu KiB: warm heap %.2f, ncclMemAlloc and two windows %.0f, %.0f times faster\n",
                   sizes[size] >> 10, ours, theirs, theirs / ours);
    }
    OK(dunnage_heap_remove_window(heap, second));
    OK(dunnage_registrar_close(second));
    OK(ncclCommDestroy(comms[1]));
    end_job();
}
