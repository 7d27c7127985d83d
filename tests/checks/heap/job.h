/* What a rank of the heap's programs starts with: MPI, a GPU, a communicator of all ranks, and a heap. */
#ifndef JOB_H
#define JOB_H

#include <dunnage_mpi.h>
#include <nccl.h>

#include "check.h"

static int rank, ranks;
static CUstream stream;
static ncclComm_t comm;
static dunnage_pool *pool;
static dunnage_group *group;
static dunnage_registrar *registrar;
static dunnage_heap *heap;

static inline void begin_job(void) {
    int devices;
    ncclUniqueId id;
    OK(MPI_Init(NULL, NULL));
    OK(MPI_Comm_rank(MPI_COMM_WORLD, &rank));
    OK(MPI_Comm_size(MPI_COMM_WORLD, &ranks));
    OK(cuInit(0));
    OK(cuDeviceGetCount(&devices));
    use_device(rank % devices);
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    if (rank == 0) OK(ncclGetUniqueId(&id));
    OK(MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD));
    OK(ncclCommInitRank(&comm, ranks, id, rank));
    OK(dunnage_pool_create(rank % devices, NULL, &pool));
    OK(dunnage_registrar_nccl(comm, NULL, &registrar));
    OK(dunnage_group_mpi(pool, MPI_COMM_WORLD, &group));
    OK(dunnage_heap_create(group, NULL, &heap));
    OK(dunnage_heap_add_window(heap, registrar));
}

static inline void end_job(void) {
    OK(dunnage_heap_remove_window(heap, registrar));
    OK(dunnage_heap_destroy(heap));
    OK(dunnage_registrar_close(registrar));
    OK(dunnage_group_destroy(group));
    OK(dunnage_pool_destroy(pool));
    OK(MPI_Barrier(MPI_COMM_WORLD));
    OK(ncclCommDestroy(comm));
    OK(cuStreamDestroy(stream));
    OK(MPI_Finalize());
}

static inline dunnage_heap_stats heap_stats(void) {
    dunnage_heap_stats stats = DUNNAGE_INIT(dunnage_heap_stats);
    OK(dunnage_heap_get_stats(heap, &stats));
    return stats;
}

/* A copy of GPU memory after the stream's work, for the caller to free. */
static inline unsigned char *fetch(const void *from, size_t bytes) {
    unsigned char *host = (unsigned char *)malloc(bytes);
    CHECK(host);
    OK(cuMemcpyDtoHAsync(host, (CUdeviceptr)from, bytes, stream));
    OK(cuStreamSynchronize(stream));
    return host;
}

#endif
