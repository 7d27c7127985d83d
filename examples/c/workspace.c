/* Workspace that is registered with an NCCL communicator before it is handed out.
 *
 *     cc workspace.c $(pkg-config --cflags --libs dunnage) -Wl,-rpath,$(dunnage paths lib) -lnccl -lcuda
 *
 * Without a GPU, add the package dunnage-sim in place of the last two. One rank keeps this short. */
#include <cuda.h>
#include <dunnage.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

static void check(int status, const char *call) {
    if (status == 0) return;
    fprintf(stderr, "%s gave %d. %s\n", call, status, dunnage_last_error());
    exit(1);
}
#define CHECK(call) check(call, #call)

int main(void) {
    CUcontext context;
    CUstream stream;
    ncclUniqueId id;
    ncclComm_t comm;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    CHECK(ncclGetUniqueId(&id));
    CHECK(ncclCommInitRank(&comm, 1, id, 0));

    dunnage_pool *pool;
    dunnage_registrar *nccl;
    CHECK(dunnage_pool_create(0, NULL, &pool));
    CHECK(dunnage_registrar_nccl(comm, NULL, &nccl));
    CHECK(dunnage_pool_attach(pool, nccl));

    /* Only the first step calls the driver's allocator and ncclCommRegister. */
    for (unsigned step = 1; step <= 10; step++) {
        size_t count = 100000 + step;
        void *send, *receive;
        unsigned last;
        CHECK(dunnage_alloc_async(pool, count * sizeof last, stream, &send));
        CHECK(dunnage_alloc_async(pool, count * sizeof last, stream, &receive));
        CHECK(cuMemsetD32Async((CUdeviceptr)send, step, count, stream));
        CHECK(ncclAllGather(send, receive, count, ncclUint32, comm, stream));
        CHECK(cuMemcpyDtoHAsync(&last, (CUdeviceptr)((unsigned *)receive + count - 1), sizeof last, stream));
        CHECK(dunnage_free_async(send, stream));
        CHECK(dunnage_free_async(receive, stream));
        CHECK(cuStreamSynchronize(stream));
        CHECK(last != step);
    }

    dunnage_pool_stats stats = DUNNAGE_INIT(dunnage_pool_stats);
    CHECK(dunnage_pool_get_stats(pool, &stats));
    printf("%d buffers took %d registration(s)\n", (int)stats.allocations, (int)stats.registrations);

    CHECK(dunnage_registrar_close(nccl)); /* before the communicator goes */
    CHECK(dunnage_pool_destroy(pool));
    CHECK(ncclCommDestroy(comm));
    CHECK(cuStreamDestroy(stream));
    return 0;
}
