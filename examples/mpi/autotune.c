/* A pencil decomposition's autotuner, as a library would write it on dunnage.
 *
 * It tries every process grid by every route that is open. One heap serves them all, with windows on each grid's row
 * and column communicators. Every transpose X -> Y -> Z is checked in full. Building it needs NCCL 2.29 or later.
 *
 *   mpicc autotune.c $(pkg-config --cflags --libs dunnage) -Wl,-rpath,$(dunnage paths lib) -lnccl -lcuda -o autotune
 *   mpirun -np 4 ./autotune [NX NY NZ]
 */
#define _POSIX_C_SOURCE 200112L
#include <cuda.h>
#include <dunnage_mpi.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

static int rank, ranks, points[3] = {96, 83, 70};
static CUstream stream;
static dunnage_heap *heap;

static void die(const char *what, const char *why) {
    fprintf(stderr, "rank %d: %s: %s\n", rank, what, why);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

#define DUNNAGE(call) ((call) == DUNNAGE_OK ? (void)0 : die(#call, dunnage_last_error()))
#define OK(call) ((call) == 0 ? (void)0 : die(#call, "failed"))
#define SAY(...) (rank == 0 ? (void)printf(__VA_ARGS__) : (void)0)

/* ---- Geometry ---- */

/* Part of the field, stored with x fastest. */
typedef struct { int start[3], count[3]; } Box;

/* Side 0 is the ranks of one row, and side 1 those of one column. */
typedef struct {
    int shape[2], place[2];
    ncclComm_t comms[2];
    dunnage_registrar *registrars[2];
} Grid;

static size_t bytes_of(Box box) { return sizeof(double) * box.count[0] * box.count[1] * box.count[2]; }

/* The pencil along `axis` of the rank at `place`. The other two axes are cut by the grid's sides, in order. */
static Box pencil(const Grid *grid, int axis, const int place[2]) {
    Box box;
    for (int a = 0, side = 0; a < 3; a++) {
        int parts = a == axis ? 1 : grid->shape[side], part = a == axis ? 0 : place[side++];
        box.start[a] = points[a] * part / parts;
        box.count[a] = points[a] * (part + 1) / parts - box.start[a];
    }
    return box;
}

static Box common_part(Box a, Box b) {
    for (int i = 0; i < 3; i++) {
        int start = a.start[i] > b.start[i] ? a.start[i] : b.start[i];
        int end_a = a.start[i] + a.count[i], end_b = b.start[i] + b.count[i], end = end_a < end_b ? end_a : end_b;
        a.start[i] = start;
        a.count[i] = end > start ? end - start : 0;
    }
    return a;
}

static size_t largest_pencil(const Grid *grid) {
    size_t most = 0;
    for (int axis = 0; axis < 3; axis++) {
        size_t bytes = bytes_of(pencil(grid, axis, grid->place));
        most = bytes > most ? bytes : most;
    }
    return most;
}

/* The bytes of the largest block that any rank sends to another of its side. */
static size_t slot_bytes(const Grid *grid, int side) {
    const int parts[3] = {grid->shape[0], grid->shape[side], grid->shape[1]};
    size_t bytes = sizeof(double);
    for (int axis = 0; axis < 3; axis++) bytes *= (points[axis] + parts[axis] - 1) / parts[axis];
    return bytes;
}

/* Queues a copy of `part` from an array that holds `from_box` to one that holds `to_box`. */
static void copy_box(char *to, Box to_box, const char *from, Box from_box, Box part) {
    CUDA_MEMCPY3D copy = {
        .srcMemoryType = CU_MEMORYTYPE_DEVICE, .srcDevice = (CUdeviceptr)from,
        .srcXInBytes = sizeof(double) * (part.start[0] - from_box.start[0]),
        .srcY = part.start[1] - from_box.start[1], .srcZ = part.start[2] - from_box.start[2],
        .srcPitch = sizeof(double) * from_box.count[0], .srcHeight = from_box.count[1],
        .dstMemoryType = CU_MEMORYTYPE_DEVICE, .dstDevice = (CUdeviceptr)to,
        .dstXInBytes = sizeof(double) * (part.start[0] - to_box.start[0]),
        .dstY = part.start[1] - to_box.start[1], .dstZ = part.start[2] - to_box.start[2],
        .dstPitch = sizeof(double) * to_box.count[0], .dstHeight = to_box.count[1],
        .WidthInBytes = sizeof(double) * part.count[0], .Height = part.count[1], .Depth = part.count[2]};
    if (bytes_of(part) > 0) OK(cuMemcpy3DAsync(&copy, stream));
}

static Grid grid_open(ncclComm_t world, int row_length) {
    Grid grid = {.shape = {row_length, ranks / row_length}, .place = {rank % row_length, rank / row_length}};
    for (int side = 0; side < 2; side++) {
        OK(ncclCommSplit(world, grid.place[1 - side], grid.place[side], &grid.comms[side], NULL));
        DUNNAGE(dunnage_registrar_nccl(grid.comms[side], NULL, &grid.registrars[side]));
        DUNNAGE(dunnage_heap_add_window(heap, grid.registrars[side]));
    }
    return grid;
}

/* The heap keeps its chunks for the next grid. */
static void grid_close(Grid *grid) {
    for (int side = 0; side < 2; side++) {
        DUNNAGE(dunnage_heap_remove_window(heap, grid->registrars[side]));
        DUNNAGE(dunnage_registrar_close(grid->registrars[side]));
    }
    MPI_Barrier(MPI_COMM_WORLD);
    for (int side = 0; side < 2; side++) OK(ncclCommDestroy(grid->comms[side]));
}

/* ---- Transposes ---- */

typedef enum { SEND, ALLTOALL, PUT, DIRECT, ROUTES } Route;
static const char *const ROUTE_NAMES[ROUTES] = {"send", "alltoall", "put", "direct"};

/* The field, and a slot for each rank of a side in what is sent and in what is received. */
typedef struct { char *field, *sent, *received; } Space;

/* What rank `peer` of a side has along `axis`. */
static Box peers_pencil(const Grid *grid, int side, int peer, int axis) {
    int place[2] = {grid->place[0], grid->place[1]};
    place[side] = peer;
    return pencil(grid, axis, place);
}

/* What goes from this rank's pencil along `axis` to the other pencil of rank `peer`, or comes from there. */
static Box block(const Grid *grid, int side, int peer, int axis) {
    return common_part(pencil(grid, axis, grid->place), peers_pencil(grid, side, peer, 2 * side + 1 - axis));
}

static void exchange_by_send(const Grid *grid, int side, Space space) {
    size_t slot = slot_bytes(grid, side);
    OK(ncclGroupStart());
    for (int peer = 0; peer < grid->shape[side]; peer++) {
        size_t out = bytes_of(block(grid, side, peer, side)), in = bytes_of(block(grid, side, peer, side + 1));
        OK(ncclSend(space.sent + peer * slot, out, ncclChar, peer, grid->comms[side], stream));
        OK(ncclRecv(space.received + peer * slot, in, ncclChar, peer, grid->comms[side], stream));
    }
    OK(ncclGroupEnd());
}

static void wait_for_signals(const Grid *grid, int side) {
    for (int peer = 0; peer < grid->shape[side]; peer++)
        OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = peer}, grid->comms[side], stream));
}

static void exchange_by_put(const Grid *grid, int side, Space space) {
    size_t slot = slot_bytes(grid, side), offset;
    void *window;
    DUNNAGE(dunnage_heap_window(heap, space.received + grid->place[side] * slot, grid->registrars[side], &window, &offset));
    /* Nothing else holds a put back, so each rank first says that it has unpacked what came before. */
    for (int peer = 0; peer < grid->shape[side]; peer++) OK(ncclSignal(peer, 0, 0, 0, grid->comms[side], stream));
    wait_for_signals(grid, side);
    for (int peer = 0; peer < grid->shape[side]; peer++)
        OK(ncclPutSignal(space.sent + peer * slot, bytes_of(block(grid, side, peer, side)), ncclChar, peer, window, offset,
                         0, 0, 0, grid->comms[side], stream));
    wait_for_signals(grid, side);
}

/* Without packing: each rank writes straight into the pencils that its peers assemble. */
static void transpose_directly(const Grid *grid, int side, Space space) {
    Box from = pencil(grid, side, grid->place), to = pencil(grid, side + 1, grid->place);
    MPI_Barrier(MPI_COMM_WORLD); /* Every peer has finished reading what it received. */
    for (int peer = 0; peer < grid->shape[side]; peer++) {
        void *there;
        DUNNAGE(dunnage_heap_peer(heap, space.received, rank + (peer - grid->place[side]) * (side ? grid->shape[0] : 1), &there));
        copy_box(there, peers_pencil(grid, side, peer, side + 1), space.field, from, block(grid, side, peer, side));
    }
    OK(cuStreamSynchronize(stream));
    MPI_Barrier(MPI_COMM_WORLD); /* Every copy has arrived. */
    copy_box(space.field, to, space.received, to, to);
    OK(cuStreamSynchronize(stream));
}

/* Turns pencils along the axis `side` into pencils along the next, in place. */
static void transpose(const Grid *grid, int side, Route route, Space space) {
    if (route == DIRECT) {
        transpose_directly(grid, side, space);
        return;
    }
    size_t slot = slot_bytes(grid, side);
    for (int peer = 0; peer < grid->shape[side]; peer++) {
        Box out = block(grid, side, peer, side);
        copy_box(space.sent + peer * slot, out, space.field, pencil(grid, side, grid->place), out);
    }
    if (route == SEND || grid->shape[side] == 1) exchange_by_send(grid, side, space);
    else if (route == PUT) exchange_by_put(grid, side, space);
    else OK(ncclAlltoAll(space.sent, space.received, slot, ncclChar, grid->comms[side], stream));
    for (int peer = 0; peer < grid->shape[side]; peer++) {
        Box in = block(grid, side, peer, side + 1);
        copy_box(space.field, pencil(grid, side + 1, grid->place), space.received + peer * slot, in, in);
    }
    OK(cuStreamSynchronize(stream));
}

/* ---- Trials ---- */

/* Fills this rank's pencil, or counts its wrong elements. No two points or trials have the same value. */
static size_t fill_or_check(char *field, Box box, int trial, int fill) {
    size_t wrong = 0, bytes = bytes_of(box);
    double *host = malloc(bytes + 1), *value = host;
    if (!host) die("malloc", "out of memory");
    if (!fill) OK(cuMemcpyDtoHAsync(host, (CUdeviceptr)field, bytes, stream));
    OK(cuStreamSynchronize(stream));
    for (int z = box.start[2]; z < box.start[2] + box.count[2]; z++)
        for (int y = box.start[1]; y < box.start[1] + box.count[1]; y++)
            for (int x = box.start[0]; x < box.start[0] + box.count[0]; x++, value++) {
                double right = (((double)trial * points[2] + z) * points[1] + y) * points[0] + x;
                if (fill) *value = right;
                wrong += *value != right;
            }
    if (fill) OK(cuMemcpyHtoDAsync((CUdeviceptr)field, host, bytes, stream));
    OK(cuStreamSynchronize(stream));
    free(host);
    return wrong;
}

/* Transposes X -> Y -> Z twice, checking each step, and gives the slowest rank's seconds for the second time. */
static double run(dunnage_group *group, const Grid *grid, Route route, Space space) {
    static int trial;
    double seconds = 0;
    for (int repeat = 0; repeat < 2; repeat++) {
        fill_or_check(space.field, pencil(grid, 0, grid->place), ++trial, 1);
        seconds = 0;
        for (int side = 0; side < 2; side++) {
            double start = MPI_Wtime();
            transpose(grid, side, route, space);
            seconds += MPI_Wtime() - start;
            size_t wrong = fill_or_check(space.field, pencil(grid, side + 1, grid->place), trial, 0);
            DUNNAGE(dunnage_group_agree(group, wrong > 0, "a transposed element is wrong"));
        }
    }
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

/* Collective. Takes a grid's buffers, or says on all ranks alike that some rank has no room. */
static int fit(const Grid *grid, Space *space) {
    size_t along_row = grid->shape[0] * slot_bytes(grid, 0), along_column = grid->shape[1] * slot_bytes(grid, 1);
    size_t slots = along_row > along_column ? along_row : along_column;
    dunnage_status status = dunnage_heap_alloc(heap, largest_pencil(grid), (void **)&space->field);
    if (status == DUNNAGE_OK) status = dunnage_heap_alloc(heap, slots, (void **)&space->sent);
    if (status == DUNNAGE_OK) status = dunnage_heap_alloc(heap, slots, (void **)&space->received);
    if (status == DUNNAGE_ERROR_OUT_OF_MEMORY)
        SAY("grid %d x %d: skipped: %s\n", grid->shape[0], grid->shape[1], dunnage_last_error());
    else DUNNAGE(status);
    return status == DUNNAGE_OK;
}

/* Why a route is closed on either side that has another rank, or NULL. All ranks get the same, and so branch alike. */
static const char *why_not(const Grid *grid, const dunnage_routes sides[2], Route route) {
    for (int side = 0; side < 2; side++) {
        const char *causes[ROUTES] = {"", sides[side].why_not_copy_engine, sides[side].why_not_put, sides[side].why_not_direct};
        if (grid->shape[side] > 1 && causes[route][0]) return causes[route];
    }
    return NULL;
}

typedef struct { int row_length; Route route; double seconds; } Choice;

static void try_routes(dunnage_group *group, const Grid *grid, Space space, Choice *best) {
    dunnage_routes sides[2] = {DUNNAGE_INIT(dunnage_routes), DUNNAGE_INIT(dunnage_routes)};
    for (int side = 0; side < 2; side++) DUNNAGE(dunnage_heap_get_routes(heap, grid->registrars[side], &sides[side]));
    for (Route route = SEND; route < ROUTES; route++) {
        const char *cause = why_not(grid, sides, route);
        double seconds = cause ? 0 : run(group, grid, route, space);
        SAY("grid %d x %d, route %s: ", grid->shape[0], grid->shape[1], ROUTE_NAMES[route]);
        if (cause) SAY("closed: %s\n", cause);
        else SAY("right, %.3f ms\n", 1e3 * seconds);
        if (!cause && (best->row_length == 0 || seconds < best->seconds)) *best = (Choice){grid->shape[0], route, seconds};
    }
}

static Choice autotune(dunnage_group *group, ncclComm_t world) {
    Choice best = {0};
    for (int row_length = 1; row_length <= ranks; row_length++) {
        if (ranks % row_length != 0) continue;
        Grid grid = grid_open(world, row_length);
        Space space = {0};
        if (fit(&grid, &space)) try_routes(group, &grid, space, &best);
        DUNNAGE(dunnage_free_async(space.field, stream));
        DUNNAGE(dunnage_free_async(space.sent, stream));
        DUNNAGE(dunnage_free_async(space.received, stream));
        grid_close(&grid);
    }
    if (best.row_length == 0) die("autotune", "no grid fits");
    return best;
}

/* Makes the GPU of this rank's place on its node current, and gives its number. */
static int choose_device(void) {
    MPI_Comm node;
    CUcontext context;
    int place, devices;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &place);
    MPI_Comm_free(&node);
    OK(cuInit(0));
    OK(cuDeviceGetCount(&devices));
    OK(cuDevicePrimaryCtxRetain(&context, place % devices));
    OK(cuCtxSetCurrent(context));
    return place % devices;
}

int main(int argc, char **argv) {
    setenv("NCCL_CTA_POLICY", "2", 0); /* ZERO, which lets an all-to-all in a window use the copy engines. */
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int axis = 0; axis < 3; axis++) {
        if (argc == 4) points[axis] = atoi(argv[1 + axis]);
        if ((argc != 1 && argc != 4) || points[axis] < ranks || points[axis] > 32768)
            die("usage", "autotune [NX NY NZ], each from the number of ranks to 32768");
    }
    int device = choose_device();
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    ncclUniqueId id;
    ncclComm_t world;
    if (rank == 0) OK(ncclGetUniqueId(&id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    OK(ncclCommInitRank(&world, ranks, id, rank));

    dunnage_pool *pool;
    dunnage_group *group;
    dunnage_group_info info = DUNNAGE_INIT(dunnage_group_info);
    DUNNAGE(dunnage_pool_create(device, NULL, &pool));
    DUNNAGE(dunnage_group_mpi(pool, MPI_COMM_WORLD, &group));
    DUNNAGE(dunnage_group_get_info(group, &info));
    SAY("%d ranks share by %s. %s\n", ranks, info.handle_types == DUNNAGE_HANDLE_TYPE_FABRIC ? "fabric" : "fd", info.fabric_fallback);

    DUNNAGE(dunnage_heap_create(group, NULL, &heap));
    Choice best = autotune(group, world);
    SAY("best: grid %d x %d, route %s\n", best.row_length, ranks / best.row_length, ROUTE_NAMES[best.route]);

    DUNNAGE(dunnage_heap_destroy(heap));
    DUNNAGE(dunnage_group_destroy(group));
    DUNNAGE(dunnage_pool_destroy(pool));
    OK(ncclCommDestroy(world));
    OK(cuStreamDestroy(stream));
    return MPI_Finalize();
}
