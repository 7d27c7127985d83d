/* What needs hardware that the project has not had: GDRCopy, several GPUs, fabric handles and several nodes. Each rank
 * prints `right` or `skipped` for each, and any wrong byte ends the job. */
#include "../heap/job.h"

enum { ROUNDS = 3 };
#define BYTES (8 * MIB)

static void say(const char *what, const char *why_not) {
    printf("rank %d: %s: %s%s\n", rank, what, *why_not ? "skipped: " : "right", why_not);
    fflush(stdout);
}

static void fill(void *ptr, int value, size_t bytes) {
    OK(cuMemsetD8Async((CUdeviceptr)ptr, (unsigned char)value, bytes, stream));
    OK(cuStreamSynchronize(stream));
}

static void expect(const void *ptr, int value, size_t bytes) {
    unsigned char *host = fetch(ptr, bytes);
    for (size_t at = 0; at < bytes; at++) CHECK(host[at] == (unsigned char)value);
    free(host);
}

/* Each round has new memory, often at the old address, where a stale pin would still reach the old pages. */
static const char *through_gdrcopy(void) {
    dunnage_registrar *gdrcopy;
    if (dunnage_registrar_gdrcopy(NULL, &gdrcopy)) return dunnage_last_error();
    for (int round = 0; round < 2 * ROUNDS; round++) {
        int is_pooled = round < ROUNDS;
        char *ptr, host[4096];
        dunnage_mapping *mapping;
        OK(is_pooled ? dunnage_alloc(pool, BYTES, (void **)&ptr) : (int)cuMemAlloc((CUdeviceptr *)&ptr, BYTES));
        fill(ptr, round + 1, BYTES);
        OK(dunnage_mapping_open(gdrcopy, ptr + MIB + 1, sizeof host, &mapping));
        OK(dunnage_mapping_read(mapping, 0, host, sizeof host));
        for (size_t at = 0; at < sizeof host; at++) CHECK(host[at]++ == round + 1);
        OK(dunnage_mapping_write(mapping, 0, host, sizeof host));
        OK(dunnage_mapping_close(mapping));
        expect(ptr + MIB + 1, round + 2, sizeof host);
        OK(is_pooled ? dunnage_free(ptr) || dunnage_pool_trim(pool, 0) : (int)cuMemFree((CUdeviceptr)ptr));
    }
    OK(dunnage_registrar_close(gdrcopy));
    return "";
}

static const char *between_two_gpus(void) {
    static char why_not[512];
    int devices;
    dunnage_pool *other;
    void *ours, *theirs;
    OK(cuDeviceGetCount(&devices));
    if (devices == 1) return "this process sees one GPU";
    OK(dunnage_pool_create((rank + 1) % devices, NULL, &other));
    OK(dunnage_alloc(pool, BYTES, &ours) || dunnage_alloc(other, BYTES, &theirs));
    fill(ours, 7, BYTES);
    dunnage_status status = dunnage_copy(theirs, ours, BYTES);
    if (status == DUNNAGE_ERROR_UNSUPPORTED) {
        snprintf(why_not, sizeof why_not, "%s", dunnage_last_error());
    } else {
        fill(ours, 0, BYTES);
        OK(status || dunnage_copy(ours, theirs, BYTES));
        expect(ours, 7, BYTES);
    }
    OK(dunnage_free(ours) || dunnage_free(theirs) || dunnage_pool_destroy(other));
    return why_not;
}

static void by_send(void *from, void *to, int next, int before) {
    OK(ncclGroupStart());
    OK(ncclSend(from, BYTES, ncclChar, next, comm, stream));
    OK(ncclRecv(to, BYTES, ncclChar, before, comm, stream));
    OK(ncclGroupEnd());
}

static void by_copy(void *from, void *to, int next, int before) {
    (void)before;
    OK(dunnage_heap_peer(heap, to, next, &to));
    OK(cuMemcpyDtoDAsync((CUdeviceptr)to, (CUdeviceptr)from, BYTES, stream));
}

/* Weak, as the NCCL that runs may be older. Its route is then closed. */
#pragma weak ncclPutSignal
#pragma weak ncclWaitSignal
static void by_put(void *from, void *to, int next, int before) {
    ncclWaitSignalDesc_t signal = {1, before, 0, 0};
    void *window;
    size_t offset;
    OK(dunnage_heap_window(heap, to, registrar, &window, &offset));
    OK(ncclPutSignal(from, BYTES, ncclChar, next, (ncclWindow_t)window, offset, 0, 0, 0, comm, stream));
    OK(ncclWaitSignal(1, &signal, comm, stream));
}

/* Each rank writes to the next one, in memory that is new in each round. */
static const char *round_the_ring(void (*route)(void *, void *, int, int), const char *why_not) {
    int before = (rank + ranks - 1) % ranks;
    for (int round = 0; round < ROUNDS && !*why_not; round++) {
        void *from, *to;
        OK(dunnage_heap_alloc(heap, BYTES, &from) || dunnage_heap_alloc(heap, BYTES, &to));
        fill(from, ROUNDS * rank + round + 1, BYTES);
        fill(to, 0, BYTES);
        OK(MPI_Barrier(MPI_COMM_WORLD));
        route(from, to, (rank + 1) % ranks, before);
        OK(cuStreamSynchronize(stream));
        OK(MPI_Barrier(MPI_COMM_WORLD));
        expect(to, ROUNDS * before + round + 1, BYTES);
        OK(dunnage_free(from) || dunnage_free(to) || dunnage_heap_trim(heap, 0));
    }
    return why_not;
}

int main(void) {
    dunnage_routes routes = DUNNAGE_INIT(dunnage_routes);
    dunnage_group_info info = DUNNAGE_INIT(dunnage_group_info);
    char host[MPI_MAX_PROCESSOR_NAME];
    int length;
    begin_job();
    CHECK(ranks > 1);
    OK(MPI_Get_processor_name(host, &length));
    printf("rank %d is on %s\n", rank, host);
    say("GDRCopy", through_gdrcopy());
    say("a copy between two GPUs", between_two_gpus());
    OK(dunnage_heap_get_routes(heap, registrar, &routes) || dunnage_group_get_info(group, &info));
    say("send and receive", round_the_ring(by_send, ""));
    say("put", round_the_ring(by_put, routes.why_not_put));
    say(info.handle_types & DUNNAGE_HANDLE_TYPE_FABRIC ? "a direct copy by fabric handles" : "a direct copy by fds",
        round_the_ring(by_copy, routes.why_not_direct));
    if (*info.fabric_fallback) say("fabric handles", info.fabric_fallback);
    end_job();
}
