/* Each rank writes one buffer of the next: a third by an NCCL put, a third by a direct copy, and a third by NVSHMEM. */
#include <dunnage_nvshmem.h>

#include "job.h"

static unsigned char value(int from, size_t at, int round) { return (unsigned char)(at % 251 + at / 4093 + 37 * from + round); }

static void write_three_ways(size_t third, int round) {
    int next = (rank + 1) % ranks;
    ncclWaitSignalDesc_t from_before = {1, (rank + ranks - 1) % ranks, 0, 0};
    char *source, *target;
    void *window, *direct, *to, *from;
    size_t offset;
    OK(dunnage_heap_alloc(heap, 3 * third, (void **)&source));
    OK(dunnage_heap_alloc(heap, 3 * third, (void **)&target));
    unsigned char *host = fetch(source, 3 * third);
    for (size_t at = 0; at < 3 * third; at++) host[at] = value(rank, at, round);
    OK(cuMemcpyHtoDAsync((CUdeviceptr)source, host, 3 * third, stream));
    OK(cuStreamSynchronize(stream));
    free(host);

    OK(dunnage_heap_window(heap, target, registrar, &window, &offset));
    OK(ncclPutSignal(source, third, ncclChar, next, (ncclWindow_t)window, offset, 0, 0, 0, comm, stream));
    OK(ncclWaitSignal(1, &from_before, comm, stream));

    OK(dunnage_heap_peer(heap, target + third, next, &direct));
    OK(cuMemcpyDtoDAsync((CUdeviceptr)direct, (CUdeviceptr)(source + third), third, stream));

    OK(dunnage_nvshmem_address(heap, target + 2 * third, &to));
    OK(dunnage_nvshmem_address(heap, source + 2 * third, &from));
    nvshmemx_putmem_on_stream(to, from, third, next, stream);
    nvshmemx_quiet_on_stream(stream);

    OK(cuStreamSynchronize(stream));
    OK(MPI_Barrier(MPI_COMM_WORLD));
    host = fetch(target, 3 * third);
    for (size_t at = 0; at < 3 * third; at++) CHECK(host[at] == value(from_before.peer, at, round));
    free(host);
    OK(dunnage_free_async(target, stream));
    OK(dunnage_free(source));
}

int main(void) {
    void *small, *out;
    begin_job();
    nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
    MPI_Comm world = MPI_COMM_WORLD;
    attributes.mpi_comm = &world;
    OK(nvshmemx_hostlib_init_attr(NVSHMEMX_INIT_WITH_MPI_COMM, &attributes));
    OK(dunnage_nvshmem_attach(heap));

    /* It stays, so that the others are not at the start of their chunk. */
    OK(dunnage_heap_alloc(heap, 1000, &small));
    size_t first = heap_stats().reserved_bytes;
    write_three_ways(MIB + 16, 0);
    write_three_ways((first / 5 + 256) & ~(size_t)255, 1);
    CHECK(heap_stats().chunks > 1);
    OK(dunnage_heap_trim(heap, 0));
    write_three_ways(4099, 2);
    if (rank == 0) printf("every byte was right three ways, in chunks of %zu MiB\n", first / MIB);

    FAILS(dunnage_heap_destroy(heap), DUNNAGE_ERROR_BUSY, "registered with NVSHMEM");
    OK(dunnage_nvshmem_detach(heap));
    FAILS(dunnage_nvshmem_address(heap, small, &out), DUNNAGE_ERROR_INVALID_ARGUMENT, "no registrar named NVSHMEM");
    OK(dunnage_free(small));
    nvshmemx_hostlib_finalize();
    end_job();
}
