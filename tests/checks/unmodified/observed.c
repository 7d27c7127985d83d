/* Two threads as ranks on the stand-ins, with NCCL loaded by dlopen. The simulator's counts show what was done for them.
 * usage: observed covered NCCL_LIKE | observed alone | observed refused
 * With -DLIBRARY this is instead NCCL_LIKE, which allocates as NCCL does for itself. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <dunnage_sim.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "plain.h"

#ifdef LIBRARY
int is_seen_as_vmm(CUdeviceptr address) {
    unsigned legacy = 1;
    OK(cuPointerGetAttribute(&legacy, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, address));
    return !legacy;
}

CUdeviceptr allocate(void) {
    CUdeviceptr address;
    OK(cuMemAlloc(&address, MIB));
    return address;
}
#else
#define FIND(library, name) (__extension__(__typeof__(&name)) dlsym(library, #name))
#define NCCL(name) FIND(nccl, name)
#define COUNT(name) dunnage_sim_count(#name)

int is_seen_as_vmm(CUdeviceptr address);
CUdeviceptr allocate(void);

static void *nccl;
static ncclUniqueId id;
static pthread_barrier_t barrier;
static const char *expected;
static __thread int rank;
static __thread CUstream stream;

/* Checks a condition while neither rank does anything. */
#define BOTH(condition) (pthread_barrier_wait(&barrier), CHECK(condition), pthread_barrier_wait(&barrier))

static ncclResult_t gather(ncclComm_t comm, CUdeviceptr buffer) {
    unsigned char result[2];
    OK(cuMemsetD8Async(buffer + rank * MIB, 1 + rank, MIB, stream));
    ncclResult_t status = NCCL(ncclAllGather)((void *)(buffer + rank * MIB), (void *)buffer, MIB, ncclUint8, comm, stream);
    if (status != ncclSuccess) return status;
    OK(cuStreamSynchronize(stream));
    OK(cuMemcpy((CUdeviceptr)result, buffer + MIB - 1, 2));
    CHECK(result[0] == 1 && result[1] == 2);
    return status;
}

static void covered(ncclComm_t comm, int device, CUdeviceptr served) {
    CUdeviceptr managed, mapped = map_handles(device, 1, 2 * MIB, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    ncclWindow_t window;
    ncclComm_t second;
    BOTH(COUNT(nccl_records) == 0);

    /* A chunk is registered once, however often its memory is allocated, used and freed. */
    OK(gather(comm, served));
    BOTH(COUNT(zero_copy_transfers) == 2 && COUNT(nccl_records) == 2);
    uint64_t registrations = dunnage_sim_calls("ncclCommRegister"), copies = dunnage_sim_calls("cuMemcpyAsync");
    for (int round = 0; round < 20; round++) {
        OK(cuMemFree(served));
        OK(cuMemAlloc(&served, 2 * MIB));
        OK(gather(comm, served));
    }
    BOTH(COUNT(zero_copy_transfers) == 42 && dunnage_sim_calls("ncclCommRegister") == registrations);

    /* A window is passed through. */
    OK(NCCL(ncclCommWindowRegister)(comm, (void *)mapped, 2 * MIB, &window, NCCL_WIN_COLL_SYMMETRIC));
    OK(gather(comm, mapped));
    BOTH(COUNT(zero_copy_transfers) == 44 && COUNT(nccl_records) == 2 && dunnage_sim_calls("cuMemcpyAsync") == copies);
    OK(NCCL(ncclCommWindowDeregister)(comm, window));
    OK(gather(comm, mapped));
    BOTH(COUNT(zero_copy_transfers) == 46 && COUNT(nccl_records) == 4);
    unmap_handles(mapped, 1, 2 * MIB);
    BOTH(COUNT(nccl_records) == 2);

    /* A failure to stage is an error of that call, and queues nothing. One rank then stages, and its stage is reused. */
    OK(cuMemAllocManaged(&managed, 2 * MIB, CU_MEM_ATTACH_GLOBAL));
    if (rank == 0) {
        dunnage_sim_fail("cuMemMap", 0, CUDA_ERROR_UNKNOWN);
        CHECK(gather(comm, managed) == ncclUnhandledCudaError && !dunnage_sim_clear_faults());
        /* In a group it is the group's error too, as many programs look only at that. */
        dunnage_sim_fail("cuMemMap", 0, CUDA_ERROR_UNKNOWN);
        OK(NCCL(ncclGroupStart)());
        CHECK(gather(comm, managed) == ncclUnhandledCudaError && NCCL(ncclGroupEnd)() == ncclUnhandledCudaError);
    }
    for (int round = 0; round < 20; round++) OK(gather(comm, rank == 0 ? managed : served));
    BOTH(COUNT(zero_copy_transfers) == 86 && COUNT(nccl_records) == 3);
    OK(cuMemFree(managed));

    /* Records come and go with a communicator. */
    for (int round = 0; round < 4; round++) {
        OK(NCCL(ncclCommSplit)(comm, 0, rank, &second, NULL));
        OK(gather(second, served));
        BOTH(COUNT(nccl_records) == 5);
        OK(round % 2 ? NCCL(ncclCommAbort)(second) : NCCL(ncclCommDestroy)(second));
        BOTH(COUNT(nccl_records) == 3);
    }

    /* Once the device is nearly full nothing is kept idle, as NCCL could not take it back. */
    size_t most = (size_t)15 << 30;
    OK(cuMemFree(served));
    BOTH(COUNT(nccl_records) == 3);
    unmap_handles(map_handles(device, 1, most, CU_MEM_HANDLE_TYPE_NONE), 1, most);
    BOTH(COUNT(nccl_records) == 0 && COUNT(device_bytes) == 0);
}

static void *run(void *argument) {
    CUcontext context;
    CUdeviceptr served;
    ncclComm_t comm;
    int device = use_device_of(rank = argument != NULL, &context);
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    OK(cuMemAlloc(&served, 2 * MIB));
    OK(NCCL(ncclCommInitRank)(&comm, 2, id, rank));
    if (!strcmp(expected, "covered")) {
        covered(comm, device, served);
    } else {
        CHECK(gather(comm, served) == (strcmp(expected, "alone") ? ncclInvalidUsage : ncclSuccess));
        BOTH(dunnage_sim_calls("ncclCommRegister") == 0);
    }
    OK(NCCL(ncclCommDestroy)(comm));
    return NULL;
}

static void nccl_keeps_its_own_memory_and_sees_vmm(const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    CUdeviceptr served, own = FIND(library, allocate)();
    OK(cuMemAlloc(&served, MIB));
    CHECK(FIND(library, is_seen_as_vmm)(served) && !FIND(library, is_seen_as_vmm)(own));
    pid_t child = fork();
    if (child == 0) exit(cuMemFree(served) != CUDA_ERROR_NOT_INITIALIZED);
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    OK(cuMemFree(own));
    OK(cuMemFree(served));
}

int main(int argc, char **argv) {
    pthread_t other;
    expected = argv[1];
    CHECK((nccl = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL)));
    OK(cuInit(0));
    OK(NCCL(ncclGetUniqueId)(&id));
    pthread_barrier_init(&barrier, NULL, 2);
    OK(pthread_create(&other, NULL, run, argv));
    run(NULL);
    OK(pthread_join(other, NULL));
    if (argc > 2) nccl_keeps_its_own_memory_and_sees_vmm(argv[2]);
    return 0;
}
#endif
