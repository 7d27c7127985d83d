/* The life of a communication library inside someone else's program, on dunnage.
 *
 * The library shares the program's communicator, hands out workspaces as plain pointers, and autotunes on communicators
 * that come and go while buffers are live. It is finalised before the program frees those. It keeps no table of handles.
 *
 *   mpicc library.c $(pkg-config --cflags --libs dunnage) -Wl,-rpath,$(dunnage paths lib) -lnccl -lcuda -o library
 *   mpirun -np 2 ./library
 */
#include <cuda.h>
#include <dunnage_mpi.h>
#include <nccl.h>
#include <stdio.h>

#define MIB ((size_t)1 << 20)

static int rank, ranks;

static void die(const char *what, const char *why) {
    fprintf(stderr, "rank %d: %s: %s\n", rank, what, why);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

#define DUNNAGE(call) ((call) == DUNNAGE_OK ? (void)0 : die(#call, dunnage_last_error()))
#define OK(call) ((call) == 0 ? (void)0 : die(#call, "failed"))
#define REQUIRE(condition) ((condition) ? (void)0 : die(#condition, "does not hold"))
#define SAY(...) (rank == 0 ? (void)printf(__VA_ARGS__) : (void)0)

/* ---- The library ---- */

typedef struct {
    ncclComm_t world;
    dunnage_registrar *registrar;
    dunnage_pool *pool;
    dunnage_group *group;
} Library;

/* Registers all the pool's memory, present and future, with a communicator that others may be using too. */
static dunnage_registrar *attach(dunnage_pool *pool, ncclComm_t comm) {
    dunnage_nccl_options options = DUNNAGE_INIT(dunnage_nccl_options);
    dunnage_registrar *registrar;
    options.shared = DUNNAGE_ON;
    DUNNAGE(dunnage_registrar_nccl(comm, &options, &registrar));
    DUNNAGE(dunnage_pool_attach(pool, registrar));
    return registrar;
}

static Library library_init(int device, ncclComm_t world) {
    Library library = {.world = world};
    DUNNAGE(dunnage_pool_create(device, NULL, &library.pool));
    library.registrar = attach(library.pool, world);
    DUNNAGE(dunnage_group_mpi(library.pool, MPI_COMM_WORLD, &library.group));
    return library;
}

/* Collective. The caller gets a pointer, and the handle is not kept. */
static void *library_malloc(const Library *library, size_t bytes) {
    dunnage_workspace *workspace;
    void *ptr;
    DUNNAGE(dunnage_workspace_alloc(library->group, bytes, NULL, &ptr, &workspace));
    return ptr;
}

static dunnage_workspace *workspace_at(const void *ptr) {
    dunnage_workspace *workspace;
    DUNNAGE(dunnage_workspace_find(ptr, &workspace));
    return workspace;
}

/* It needs no library, so it also works after finalising. */
static void library_free(void *ptr) { DUNNAGE(dunnage_workspace_free(workspace_at(ptr))); }

/* Passes every rank's field to the next rank, through a workspace of `piece` bytes. */
static void library_shift(ncclComm_t comm, char *field, size_t bytes, void *work, size_t piece, CUstream stream) {
    for (size_t done = 0; done < bytes; done += piece) {
        OK(ncclGroupStart());
        OK(ncclSend(field + done, piece, ncclChar, (rank + 1) % ranks, comm, stream));
        OK(ncclRecv(work, piece, ncclChar, (rank + ranks - 1) % ranks, comm, stream));
        OK(ncclGroupEnd());
        OK(cuMemcpyDtoDAsync((CUdeviceptr)(field + done), (CUdeviceptr)work, piece, stream));
    }
}

/* Times one candidate, on a communicator and a trial field of its own. */
static double time_candidate(const Library *library, size_t bytes, void *work, size_t piece, CUstream stream) {
    ncclComm_t comm;
    void *trial;
    double seconds = 0;
    OK(ncclCommSplit(library->world, 0, rank, &comm, NULL));
    dunnage_registrar *registrar = attach(library->pool, comm);
    DUNNAGE(dunnage_alloc_async(library->pool, bytes, stream, &trial));
    for (int repeat = 0; repeat < 2; repeat++) {
        double start = MPI_Wtime();
        library_shift(comm, trial, bytes, work, piece, stream);
        OK(cuStreamSynchronize(stream));
        seconds = MPI_Wtime() - start;
    }
    DUNNAGE(dunnage_free_finished(trial));
    /* The registrations go with the registrar, and every buffer lives on. */
    DUNNAGE(dunnage_registrar_close(registrar));
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    OK(ncclCommDestroy(comm));
    return seconds;
}

/* Collective. Gives the best size of a piece, and leaves `work` with exactly that size. */
static size_t library_autotune(const Library *library, size_t bytes, void **work, CUstream stream) {
    size_t best = 0;
    double best_seconds = 0;
    for (size_t piece = bytes / 4; piece <= bytes; piece *= 2) {
        DUNNAGE(dunnage_workspace_resize(workspace_at(*work), piece, work));
        double seconds = time_candidate(library, bytes, *work, piece, stream);
        SAY("pieces of %zu MiB: %.3f ms\n", piece / MIB, 1e3 * seconds);
        if (best == 0 || seconds < best_seconds) best = piece, best_seconds = seconds;
    }
    /* The trials' memory goes, and then the room to spare that resizing took. */
    DUNNAGE(dunnage_pool_trim(library->pool, 0));
    DUNNAGE(dunnage_workspace_reallocate(workspace_at(*work), best, work));
    return best;
}

/* The program may still have buffers, and others may still use the communicator's registrar. */
static void library_finalize(Library *library) {
    DUNNAGE(dunnage_group_destroy(library->group));
    DUNNAGE(dunnage_registrar_close(library->registrar));
    DUNNAGE(dunnage_pool_give_up(library->pool));
}

/* ---- The program ---- */

static void require_all_bytes(const char *field, size_t bytes, int value, CUstream stream) {
    static unsigned char host[MIB];
    for (size_t done = 0; done < bytes; done += MIB) {
        OK(cuMemcpyDtoHAsync(host, (CUdeviceptr)(field + done), MIB, stream));
        OK(cuStreamSynchronize(stream));
        for (size_t index = 0; index < MIB; index++) REQUIRE(host[index] == value);
    }
}

static int is_device_memory(const void *ptr) {
    dunnage_pointer_info region = DUNNAGE_INIT(dunnage_pointer_info);
    DUNNAGE(dunnage_classify(ptr, &region));
    return region.kind == DUNNAGE_MEMORY_VMM;
}

int main(int argc, char **argv) {
    const size_t bytes = 16 * MIB;
    int devices;
    CUcontext context;
    CUstream stream;
    ncclUniqueId id;
    ncclComm_t world;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    OK(cuInit(0) || cuDeviceGetCount(&devices));
    OK(cuDevicePrimaryCtxRetain(&context, rank % devices) || cuCtxSetCurrent(context));
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    if (rank == 0) OK(ncclGetUniqueId(&id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    OK(ncclCommInitRank(&world, ranks, id, rank));

    /* The second stands for another library, which knows nothing of the first and ends before it. */
    Library library = library_init(rank % devices, world), other = library_init(rank % devices, world);
    char *field = library_malloc(&library, bytes);
    void *work = library_malloc(&library, 1);
    OK(cuMemsetD8Async((CUdeviceptr)field, (unsigned char)(rank + 1), bytes, stream));

    const size_t piece = library_autotune(&library, bytes, &work, stream);
    dunnage_pool_stats stats = DUNNAGE_INIT(dunnage_pool_stats);
    DUNNAGE(dunnage_pool_get_stats(library.pool, &stats));
    REQUIRE(stats.reserved_bytes == bytes + piece);
    SAY("after autotuning: holds only its live buffers, %zu MiB of a peak of %zu\n", stats.reserved_bytes / MIB,
        stats.peak_reserved_bytes / MIB);

    library_finalize(&other);
    library_shift(world, field, bytes, work, piece, stream);
    library_finalize(&library);
    require_all_bytes(field, bytes, (unsigned char)((rank + ranks - 1) % ranks + 1), stream);
    SAY("shift: right, field %p\n", (void *)field);

    MPI_Barrier(MPI_COMM_WORLD);
    OK(ncclCommDestroy(world));
    library_free(work);
    library_free(field);
    REQUIRE(!is_device_memory(work) && !is_device_memory(field));
    SAY("the pool went with its last buffer\n");
    OK(cuStreamDestroy(stream));
    return MPI_Finalize();
}
