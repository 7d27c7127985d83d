/* A random MPI program of NCCL operations, in which each rank picks its own kinds of memory. It checks every result,
 * and prints a digest of them for each rank.
 * usage: random SEED STEPS [daring]
 * A daring program also does what hangs unless all operands get registered: it captures operations on VMM memory, and
 * registers some of its own. SCALE in the environment multiplies the sizes. */
#define _POSIX_C_SOURCE 200809L
#include <mpi.h>
#include <pthread.h>

#include "plain.h"

#define FD CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

enum { MOST_OPERATIONS = 3, FRESH_BYTES = 16 << 20 };
enum kind { MALLOC, PITCHED, MANAGED, ASYNC, PINNED, UNSHAREABLE, VMM, TWO_HANDLES, REGISTERED, KINDS };
enum verb { RING, ALL_REDUCE, BROADCAST, BCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, GATHER, SCATTER, VERBS };

struct memory {
    enum kind kind;
    CUdeviceptr base, start;
    size_t handle_bytes;
    void *record;
};

struct operation {
    enum verb verb;
    int root;
    uint32_t salt;
    /* In words: one rank's block, and what this rank reads and writes. */
    size_t count, read, written;
    CUdeviceptr from, to;
};

struct step {
    ncclComm_t comm;
    int rank, ranks, operations, memories, is_captured;
    struct operation operation[MOST_OPERATIONS];
    struct memory memory[2 * MOST_OPERATIONS];
};

static CUcontext context;
static CUstream stream;
static int device, is_daring;
/* Addresses that no memory has had. A program may not register others: a graph may have left NCCL a record there. */
static CUdeviceptr *fresh;
/* All ranks draw the same from the first, and each its own from the second. */
static uint64_t common, own, digest;

static uint32_t draw(uint64_t *state, uint32_t bound) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*state >> 33) % bound;
}

static CUdeviceptr allocate(struct step *step, size_t words) {
    struct memory *memory = &step->memory[step->memories++];
    size_t offset = 16 * draw(&own, 64), bytes = offset + 4 * words, pitch;
    uint32_t kinds = is_daring ? KINDS : step->is_captured ? UNSHAREABLE : REGISTERED;
    void *host;
    *memory = (struct memory){.kind = draw(&own, 3) ? draw(&own, kinds) : MALLOC};
    memory->handle_bytes = (bytes + 2 * MIB - 1) / (2 * MIB) * (2 * MIB);
    switch (memory->kind) {
    case MALLOC: OK(cuMemAlloc(&memory->base, bytes)); break;
    case PITCHED: OK(cuMemAllocPitch(&memory->base, &pitch, 1000, bytes / 1000 + 1, 4)); break;
    case MANAGED: OK(cuMemAllocManaged(&memory->base, bytes, CU_MEM_ATTACH_GLOBAL)); break;
    case ASYNC: OK(cuMemAllocAsync(&memory->base, bytes, stream)); break;
    case PINNED:
        OK(cuMemAllocHost(&host, bytes));
        memory->base = (CUdeviceptr)host;
        break;
    case UNSHAREABLE: memory->base = map_handles(device, 1, memory->handle_bytes, CU_MEM_HANDLE_TYPE_NONE); break;
    case TWO_HANDLES:
        memory->base = map_handles(device, 2, memory->handle_bytes, FD);
        offset = memory->handle_bytes - words / 8 * 16;
        break;
    case REGISTERED:
        CHECK(bytes <= FRESH_BYTES);
        memory->base = map_at(*fresh++, device, 1, memory->handle_bytes = FRESH_BYTES, FD);
        break;
    default: memory->base = map_handles(device, 1, memory->handle_bytes, FD);
    }
    return memory->start = memory->base + offset;
}

static void *release(void *argument) {
    struct step *step = argument;
    OK(cuCtxSetCurrent(context));
    for (struct memory *memory = step->memory; memory < step->memory + step->memories; memory++) {
        if (memory->kind == PINNED) OK(cuMemFreeHost((void *)memory->base));
        else if (memory->kind < UNSHAREABLE) OK(cuMemFree(memory->base));
        else unmap_handles(memory->base, 1 + (memory->kind == TWO_HANDLES), memory->handle_bytes);
    }
    step->memories = 0;
    return NULL;
}

static void choose(struct step *step, struct operation *op) {
    static const size_t counts[] = {1, 300, 5000, 20000, 70000};
    const char *scale = getenv("SCALE");
    op->verb = draw(&common, VERBS);
    op->root = draw(&common, step->ranks);
    op->salt = draw(&common, 1 << 30);
    op->count = counts[draw(&common, 5)] * (scale ? atoi(scale) : 1) + draw(&common, 9);
    size_t one = op->count, all = one * step->ranks, is_root = step->rank == op->root;
    size_t read[VERBS] = {one, one, one * is_root, one * is_root, one, one, all, all, one, all * is_root};
    size_t written[VERBS] = {one, one, one, one, one * is_root, all, one, all, all * is_root, one};
    op->read = read[op->verb], op->written = written[op->verb];
    int may_be_in_place = op->verb != RING && op->verb != ALL_TO_ALL;
    if (op->verb == BCAST || (may_be_in_place && op->read && op->written && draw(&own, 2))) {
        op->from = op->to = allocate(step, op->read > op->written ? op->read : op->written);
        if (op->read == all) op->to += 4 * one * step->rank;
        if (op->written == all) op->from += 4 * one * step->rank;
    } else {
        op->from = op->read ? allocate(step, op->read) : 0;
        op->to = op->written ? allocate(step, op->written) : 0;
    }
    /* NCCL wants all ranks or none to register the result of an all-reduce. */
    for (struct memory *memory = step->memory; memory < step->memory + step->memories; memory++)
        if (memory->kind == REGISTERED && !memory->record) {
            if (op->verb == ALL_REDUCE) memory->kind = VMM;
            else OK(ncclCommRegister(step->comm, (void *)memory->base, memory->handle_bytes, &memory->record));
        }
}

static uint32_t input(const struct operation *op, int rank, size_t index) {
    return (op->salt + (uint32_t)index) * 2654435761u + (uint32_t)rank * 40503u;
}

static uint32_t output(const struct step *step, const struct operation *op, size_t index) {
    size_t mine = op->count * step->rank, within = index % op->count;
    int block = (int)(index / op->count);
    uint32_t sum = 0;
    switch (op->verb) {
    case RING: return input(op, (step->rank + step->ranks - op->root) % step->ranks, index);
    case BROADCAST: case BCAST: return input(op, op->root, index);
    case ALL_GATHER: case GATHER: return input(op, block, within);
    case ALL_TO_ALL: return input(op, block, mine + within);
    case SCATTER: return input(op, op->root, mine + index);
    default:
        for (int rank = 0; rank < step->ranks; rank++) sum += input(op, rank, index + (op->verb == REDUCE_SCATTER) * mine);
        return sum;
    }
}

static void write_inputs(const struct step *step) {
    for (const struct operation *op = step->operation; op < step->operation + step->operations; op++) {
        uint32_t *words = malloc(4 * op->read + 4);
        for (size_t i = 0; i < op->read; i++) words[i] = input(op, step->rank, i);
        if (op->read) OK(cuMemcpyAsync(op->from, (CUdeviceptr)words, 4 * op->read, stream));
        OK(cuStreamSynchronize(stream));
        free(words);
    }
}

static void check_outputs(const struct step *step) {
    for (const struct operation *op = step->operation; op < step->operation + step->operations; op++) {
        uint32_t *words = malloc(4 * op->written + 4);
        OK(cuStreamSynchronize(stream));
        if (op->written) OK(cuMemcpyAsync((CUdeviceptr)words, op->to, 4 * op->written, stream));
        OK(cuStreamSynchronize(stream));
        for (size_t i = 0; i < op->written; i++) {
            CHECK(words[i] == output(step, op, i));
            digest = digest * 31 + words[i];
        }
        free(words);
    }
}

static ncclResult_t call(const struct step *step, const struct operation *op) {
    void *from = (void *)op->from, *to = (void *)op->to;
    ncclComm_t comm = step->comm;
    switch (op->verb) {
    case RING:
        OK(ncclGroupStart());
        OK(ncclSend(from, op->count, ncclUint32, (step->rank + op->root) % step->ranks, comm, stream));
        OK(ncclRecv(to, op->count, ncclUint32, (step->rank + step->ranks - op->root) % step->ranks, comm, stream));
        return ncclGroupEnd();
    case ALL_REDUCE: return ncclAllReduce(from, to, op->count, ncclUint32, ncclSum, comm, stream);
    case BROADCAST: return ncclBroadcast(from, to, op->count, ncclUint32, op->root, comm, stream);
    case BCAST: return ncclBcast(to, op->count, ncclUint32, op->root, comm, stream);
    case REDUCE: return ncclReduce(from, to, op->count, ncclUint32, ncclSum, op->root, comm, stream);
    case ALL_GATHER: return ncclAllGather(from, to, op->count, ncclUint32, comm, stream);
    case REDUCE_SCATTER: return ncclReduceScatter(from, to, op->count, ncclUint32, ncclSum, comm, stream);
    case ALL_TO_ALL: return ncclAlltoAll(from, to, op->count, ncclUint32, comm, stream);
    case GATHER: return ncclGather(from, to, op->count, ncclUint32, op->root, comm, stream);
    default: return ncclScatter(from, to, op->count, ncclUint32, op->root, comm, stream);
    }
}

/* In a group, the inputs are written only after the calls: NCCL reads them no earlier than its end. */
static void enqueue(const struct step *step) {
    int is_late = step->operations > 1 && !step->is_captured;
    if (!is_late && !step->is_captured) write_inputs(step);
    if (step->operations == 1) {
        settle(call(step, step->operation), step->comm);
        return;
    }
    OK(ncclGroupStart());
    for (int i = 0; i < step->operations; i++) OK(call(step, &step->operation[i]));
    if (is_late) write_inputs(step);
    settle(ncclGroupEnd(), step->comm);
}

static void *run(void *argument) {
    struct step *step = argument;
    OK(cuCtxSetCurrent(context));
    if (step->is_captured) {
        CUgraph graph;
        CUgraphExec executable;
        OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
        enqueue(step);
        OK(cuStreamEndCapture(stream, &graph));
        OK(cuGraphInstantiate(&executable, graph, 0));
        for (int launch = 0; launch < 2; launch++) {
            for (int i = 0; i < step->operations; i++) step->operation[i].salt++;
            write_inputs(step);
            OK(cuGraphLaunch(executable, stream));
            check_outputs(step);
        }
        OK(cuGraphExecDestroy(executable));
        OK(cuGraphDestroy(graph));
    } else {
        enqueue(step);
        check_outputs(step);
    }
    for (struct memory *memory = step->memory; memory < step->memory + step->memories; memory++)
        if (memory->record) OK(ncclCommDeregister(step->comm, memory->record));
    return NULL;
}

static ncclComm_t split(ncclComm_t world, int rank, int ranks) {
    ncclComm_t part = NULL;
    int by_parity = draw(&common, 2);
    settle(ncclCommSplit(world, ranks < 4 ? 0 : by_parity ? rank % 2 : rank / 2, -rank, &part, NULL), world);
    settle(ncclSuccess, part);
    return part;
}

int main(int argc, char **argv) {
    int rank, ranks;
    ncclUniqueId id;
    ncclComm_t world;
    CHECK(argc >= 3);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    common = strtoull(argv[1], NULL, 10), own = common * 1000003 + rank + 1, is_daring = argc > 3;
    device = use_device_of(rank, &context);
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    fresh = calloc(atoi(argv[2]), 2 * MOST_OPERATIONS * sizeof *fresh);
    for (int i = 0; i < atoi(argv[2]) * 2 * MOST_OPERATIONS; i++) OK(cuMemAddressReserve(&fresh[i], FRESH_BYTES, 0, 0, 0));
    if (rank == 0) OK(ncclGetUniqueId(&id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    OK(ncclCommInitRank(&world, ranks, id, rank));
    ncclComm_t part = split(world, rank, ranks);

    /* Each step runs on a thread of its own, while this one frees the memory of the step before. */
    static struct step steps[2];
    for (int index = 0; index < atoi(argv[2]); index++) {
        struct step *step = &steps[index % 2], *before = &steps[1 - index % 2];
        pthread_t thread;
        if (index % 16 == 15) {
            OK(ncclCommDestroy(part));
            part = split(world, rank, ranks);
        }
        step->comm = draw(&common, 3) ? world : part;
        OK(ncclCommUserRank(step->comm, &step->rank));
        OK(ncclCommCount(step->comm, &step->ranks));
        step->is_captured = draw(&common, 4) == 0;
        step->operations = draw(&common, 2) ? 1 : 2 + draw(&common, MOST_OPERATIONS - 1);
        for (int i = 0; i < step->operations; i++) choose(step, &step->operation[i]);
        if (step->is_captured) release(before);
        OK(pthread_create(&thread, NULL, run, step));
        release(before);
        OK(pthread_join(thread, NULL));
    }
    release(&steps[0]);
    release(&steps[1]);
    MPI_Barrier(MPI_COMM_WORLD);
    OK(ncclCommDestroy(part));
    OK(ncclCommDestroy(world));
    printf("rank %d: %016llx\n", rank, (unsigned long long)digest);
    return MPI_Finalize();
}
