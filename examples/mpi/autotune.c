/* A pencil decomposition's autotuner, as a library would write it on dunnage.
 *
 * It tries every process grid, with row and column communicators, on two workspaces that are only resized. On the best
 * grid it then transposes X -> Y -> Z by NCCL, by window and by direct put. Every transpose is checked in full.
 *
 *   mpicc autotune.c $(pkg-config --cflags --libs dunnage) -lnccl -lcuda -o autotune
 *   mpirun -np 4 ./autotune [NX NY NZ]
 */
#include <cuda.h>
#include <dunnage_mpi.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

static int rank, ranks, points[3] = {96, 83, 70};
static CUstream stream;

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
    }
    return grid;
}

/* Closing a registrar takes its registrations off the workspaces, which live on. */
static void grid_close(Grid *grid) {
    for (int side = 0; side < 2; side++) DUNNAGE(dunnage_registrar_close(grid->registrars[side]));
    MPI_Barrier(MPI_COMM_WORLD);
    for (int side = 0; side < 2; side++) OK(ncclCommDestroy(grid->comms[side]));
}

/* ---- Transposes ---- */

typedef struct { dunnage_workspace *handle; char *ptr; } Space;

/* Collective. Each rank asks for what it needs, and all get the largest. */
static Space space_open(dunnage_group *group, size_t bytes, const dunnage_workspace_options *options) {
    Space space;
    DUNNAGE(dunnage_workspace_alloc(group, bytes, options, (void **)&space.ptr, &space.handle));
    return space;
}

static dunnage_workspace_info space_info(Space space) {
    dunnage_workspace_info info = DUNNAGE_INIT(dunnage_workspace_info);
    DUNNAGE(dunnage_workspace_get_info(space.handle, &info));
    return info;
}

/* What rank `peer` of a side has along `axis`. */
static Box peers_pencil(const Grid *grid, int side, int peer, int axis) {
    int place[2] = {grid->place[0], grid->place[1]};
    place[side] = peer;
    return pencil(grid, axis, place);
}

/* Turns pencils along the axis `side` into pencils along the next, in place, through the two halves of `work`. */
static void transpose_by_nccl(const Grid *grid, int side, char *field, Space work) {
    Box from = pencil(grid, side, grid->place), to = pencil(grid, side + 1, grid->place);
    char *const halves[2] = {work.ptr, work.ptr + space_info(work).bytes / 2};
    char *send = halves[0], *receive = halves[1];
    /* NCCL queues its work at the group's end, which is after the packing. */
    OK(ncclGroupStart());
    for (int peer = 0; peer < grid->shape[side]; peer++) {
        Box out = common_part(from, peers_pencil(grid, side, peer, side + 1));
        Box in = common_part(to, peers_pencil(grid, side, peer, side));
        copy_box(send, out, field, from, out);
        OK(ncclSend(send, bytes_of(out), ncclChar, peer, grid->comms[side], stream));
        OK(ncclRecv(receive, bytes_of(in), ncclChar, peer, grid->comms[side], stream));
        send += bytes_of(out);
        receive += bytes_of(in);
    }
    OK(ncclGroupEnd());
    receive = halves[1];
    for (int peer = 0; peer < grid->shape[side]; peer++) {
        Box in = common_part(to, peers_pencil(grid, side, peer, side));
        copy_box(field, to, receive, in, in);
        receive += bytes_of(in);
    }
    OK(cuStreamSynchronize(stream));
}

/* The same without packing: each rank writes straight into the pencils that its peers assemble in `work`. */
static void transpose_by_put(const Grid *grid, int side, char *field, Space work) {
    Box from = pencil(grid, side, grid->place), to = pencil(grid, side + 1, grid->place);
    MPI_Barrier(MPI_COMM_WORLD); /* Every peer has finished reading its workspace. */
    for (int peer = 0; peer < grid->shape[side]; peer++) {
        Box theirs = peers_pencil(grid, side, peer, side + 1);
        void *there;
        DUNNAGE(dunnage_workspace_peer(work.handle, rank + (peer - grid->place[side]) * (side ? grid->shape[0] : 1), &there));
        copy_box(there, theirs, field, from, common_part(from, theirs));
    }
    OK(cuStreamSynchronize(stream));
    MPI_Barrier(MPI_COMM_WORLD); /* Every put has arrived. */
    copy_box(field, to, work.ptr, to, to);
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

typedef void Transpose(const Grid *, int side, char *field, Space work);

/* Transposes X -> Y -> Z twice, checking each step, and gives the slowest rank's seconds for the second time. */
static double run(dunnage_group *group, const Grid *grid, Transpose *transpose, Space field, Space work) {
    static int trial;
    double seconds = 0;
    for (int repeat = 0; repeat < 2; repeat++) {
        fill_or_check(field.ptr, pencil(grid, 0, grid->place), ++trial, 1);
        seconds = 0;
        for (int side = 0; side < 2; side++) {
            double start = MPI_Wtime();
            transpose(grid, side, field.ptr, work);
            seconds += MPI_Wtime() - start;
            size_t wrong = fill_or_check(field.ptr, pencil(grid, side + 1, grid->place), trial, 0);
            DUNNAGE(dunnage_group_agree(group, wrong > 0, "a transposed element is wrong"));
        }
    }
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

/* Collective. Makes room for a grid, or says on all ranks alike that some rank has none. */
static int fit(const Grid *grid, Space *field, Space *work) {
    dunnage_status status = dunnage_workspace_resize(field->handle, largest_pencil(grid), (void **)&field->ptr);
    if (status == DUNNAGE_OK) status = dunnage_workspace_resize(work->handle, 2 * largest_pencil(grid), (void **)&work->ptr);
    if (status == DUNNAGE_ERROR_OUT_OF_MEMORY) SAY("grid %d x %d: skipped: %s\n", grid->shape[0], grid->shape[1], dunnage_last_error());
    else DUNNAGE(status);
    return status == DUNNAGE_OK;
}

/* Gives the row length of the fastest grid. */
static int autotune(dunnage_group *group, ncclComm_t world, Space *field) {
    dunnage_workspace_options options = DUNNAGE_INIT(dunnage_workspace_options);
    options.label = "autotuner";
    Space work = space_open(group, 0, &options);
    int best = 0;
    double best_seconds = 0;
    for (int row_length = 1; row_length <= ranks; row_length++) {
        if (ranks % row_length != 0) continue;
        Grid grid = grid_open(world, row_length);
        if (fit(&grid, field, &work)) {
            DUNNAGE(dunnage_workspace_register(work.handle, grid.registrars, 2));
            double seconds = run(group, &grid, transpose_by_nccl, *field, work);
            SAY("grid %d x %d: right, %.3f ms\n", grid.shape[0], grid.shape[1], 1e3 * seconds);
            if (best == 0 || seconds < best_seconds) best = row_length, best_seconds = seconds;
        }
        grid_close(&grid);
    }
    DUNNAGE(dunnage_workspace_free(work.handle));
    if (best == 0) die("autotune", "no grid fits");
    return best;
}

/* Runs one route on a workspace of its own. Fallbacks are the same on all ranks, so all take the same branch. */
static void try_route(const char *name, dunnage_group *group, const Grid *grid, Transpose *transpose, Space field,
                      dunnage_workspace_options options) {
    options.label = name;
    SAY("route %s: starting\n", name);
    Space work = space_open(group, 2 * largest_pencil(grid), &options);
    dunnage_workspace_info info = space_info(work);
    if (info.window_fallback[0] || info.peer_fallback[0]) {
        SAY("route %s: not available: %s%s\n", name, info.window_fallback, info.peer_fallback);
    } else {
        double seconds = run(group, grid, transpose, field, work);
        SAY("route %s: right, %.3f ms, workspace %p\n", name, 1e3 * seconds, info.ptr);
    }
    DUNNAGE(dunnage_workspace_free(work.handle));
}

static void try_routes(dunnage_group *group, const Grid *grid, Space field) {
    dunnage_workspace_options options = DUNNAGE_INIT(dunnage_workspace_options);
    options.registrars = grid->registrars;
    options.registrar_count = 2;
    try_route("nccl", group, grid, transpose_by_nccl, field, options);

    /* A workspace is the window of one communicator: here the longer side's. The other is registered plainly. */
    int longer = grid->shape[1] > grid->shape[0];
    options.window = grid->registrars[longer];
    options.registrars = &grid->registrars[1 - longer];
    options.registrar_count = 1;
    try_route("window", group, grid, transpose_by_nccl, field, options);

    /* Only the ranks of this row and this column are mapped. */
    int *peers = malloc(sizeof(int) * (grid->shape[0] + grid->shape[1])), count = 0;
    if (!peers) die("malloc", "out of memory");
    for (int other = 0; other < ranks; other++)
        if (other % grid->shape[0] == grid->place[0] || other / grid->shape[0] == grid->place[1]) peers[count++] = other;
    dunnage_workspace_options direct = DUNNAGE_INIT(dunnage_workspace_options);
    direct.peers = DUNNAGE_PEERS_LISTED;
    direct.peer_ranks = peers;
    direct.peer_count = count;
    try_route("put", group, grid, transpose_by_put, field, direct);
    free(peers);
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

    Space field = space_open(group, 0, NULL);
    Grid grid = grid_open(world, autotune(group, world, &field));
    SAY("best grid: %d x %d\n", grid.shape[0], grid.shape[1]);
    DUNNAGE(dunnage_workspace_resize(field.handle, largest_pencil(&grid), (void **)&field.ptr));
    try_routes(group, &grid, field);

    DUNNAGE(dunnage_workspace_free(field.handle));
    grid_close(&grid);
    DUNNAGE(dunnage_group_destroy(group));
    DUNNAGE(dunnage_pool_destroy(pool));
    OK(ncclCommDestroy(world));
    OK(cuStreamDestroy(stream));
    return MPI_Finalize();
}
