/* What two MPI ranks may rely on around NCCL's operations. It passes on NCCL alone too. */
#include <mpi.h>
#include <pthread.h>

#include "plain.h"

static int rank, device;
static CUcontext context;
static CUstream stream, second;
static ncclComm_t comm;

static CUdeviceptr allocate(size_t bytes) {
    CUdeviceptr address;
    OK(cuMemAlloc(&address, bytes));
    return address;
}

static void post_exchange(CUdeviceptr sent, CUdeviceptr received) {
    OK(ncclSend((void *)sent, MIB, ncclUint8, !rank, comm, stream));
    OK(ncclRecv((void *)received, MIB, ncclUint8, !rank, comm, stream));
}

/* Makes both buffers operands, and waits until they are idle again. */
static void exchange(CUdeviceptr sent, CUdeviceptr received) {
    OK(ncclGroupStart());
    post_exchange(sent, received);
    OK(ncclGroupEnd());
    OK(cuStreamSynchronize(stream));
}

static CUdeviceptr map_and_use(CUdeviceptr received) {
    CUdeviceptr mapped = map_handles(device, 1, 2 * MIB, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    exchange(mapped, received);
    return mapped;
}

/* A group's operations come after the earlier work of all its streams, and before their later work. */
static void a_group_is_ordered_on_all_its_streams(CUstream producer, CUstream consumer) {
    CUdeviceptr sent, received, other = allocate(3 * MIB);
    unsigned char result = 0;
    OK(cuMemAllocAsync(&sent, MIB, stream));
    OK(cuMemAllocAsync(&received, 2 * MIB, stream));
    OK(cuMemsetD8Async(received, 0, 2 * MIB, stream));
    OK(cuStreamSynchronize(stream));
    for (int value = 200; value >= 7; value--) OK(cuMemsetD8Async(sent, value, MIB, producer));
    OK(ncclGroupStart());
    OK(ncclAllGather((void *)sent, (void *)received, MIB, ncclUint8, comm, stream));
    OK(ncclAllGather((void *)other, (void *)(other + MIB), MIB, ncclUint8, comm, second));
    OK(ncclGroupEnd());
    OK(cuMemcpyDtoHAsync(&result, received + !rank * MIB, 1, consumer));
    OK(cuStreamSynchronize(consumer));
    CHECK(result == 7);
    OK(cuMemFree(other));
    OK(cuMemFreeAsync(sent, stream));
    OK(cuMemFreeAsync(received, stream));
}

static void an_unmap_waits_for_nothing(void) {
    CUdeviceptr received = allocate(MIB), mapped = map_and_use(received);
    CUgraph graph;
    OK(cuStreamBeginCapture(second, CU_STREAM_CAPTURE_MODE_RELAXED));
    OK(cuMemsetD8Async(received, 1, 1, second));
    unmap_handles(mapped, 1, 2 * MIB);
    OK(cuStreamEndCapture(second, &graph));
    OK(cuGraphDestroy(graph));
    OK(cuMemFree(received));
}

/* The new buffer takes the place of an idle one that was an operand. */
static void *allocate_and_unmap(void *mapped) {
    OK(cuCtxSetCurrent(context));
    CUdeviceptr larger = allocate(400 * MIB);
    unmap_handles((CUdeviceptr)mapped, 1, 2 * MIB);
    return (void *)larger;
}

static void an_open_group_holds_up_no_other_thread(void) {
    CUdeviceptr sent = allocate(MIB), received = allocate(MIB), freed = allocate(200 * MIB), mapped = map_and_use(received);
    pthread_t thread;
    void *larger;
    exchange(freed, received);
    OK(cuMemFree(freed));
    OK(ncclGroupStart());
    post_exchange(sent, received);
    OK(pthread_create(&thread, NULL, allocate_and_unmap, (void *)mapped));
    OK(pthread_join(thread, &larger));
    OK(ncclGroupEnd());
    OK(cuMemFree((CUdeviceptr)larger));
}

/* One rank is in place, and the other sends from memory that it has not registered. */
static void an_all_reduce_into_registered_memory_ends(void) {
    CUdeviceptr plain = allocate(MIB), received = allocate(MIB);
    unsigned char result = 0;
    void *registered, *handle;
    exchange(plain, received);
    OK(ncclMemAlloc(&registered, 2 * MIB));
    OK(ncclCommRegister(comm, registered, 2 * MIB, &handle));
    CUdeviceptr sent = rank ? plain : (CUdeviceptr)registered;
    OK(cuMemsetD8Async(sent, 3 + rank, MIB, stream));
    OK(ncclAllReduce((void *)sent, registered, MIB, ncclUint8, ncclSum, comm, stream));
    OK(cuMemcpyDtoHAsync(&result, (CUdeviceptr)registered + MIB - 1, 1, stream));
    OK(cuStreamSynchronize(stream));
    CHECK(result == 7);
    OK(ncclCommDeregister(comm, handle));
    OK(ncclMemFree(registered));
}

int main(void) {
    ncclUniqueId id;
    OK(MPI_Init(NULL, NULL));
    OK(MPI_Comm_rank(MPI_COMM_WORLD, &rank));
    device = use_device_of(rank, &context);
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    OK(cuStreamCreate(&second, CU_STREAM_NON_BLOCKING));
    if (rank == 0) OK(ncclGetUniqueId(&id));
    OK(MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD));
    OK(ncclCommInitRank(&comm, 2, id, rank));
    a_group_is_ordered_on_all_its_streams(stream, second);
    a_group_is_ordered_on_all_its_streams(second, stream);
    an_unmap_waits_for_nothing();
    an_open_group_holds_up_no_other_thread();
    an_all_reduce_into_registered_memory_ends();
    OK(MPI_Barrier(MPI_COMM_WORLD));
    OK(ncclCommDestroy(comm));
    return MPI_Finalize();
}
