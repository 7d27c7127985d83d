/* Bad arguments to the heap's calls: one rank's are every rank's error, and the heap goes on working. */
#include "job.h"

static int refuse(void *user, void *base, size_t bytes, void **handle) {
    (void)user, (void)base, (void)bytes, (void)handle;
    return 7;
}

static void never(void *user, void *base, size_t bytes, void *handle) {
    (void)user, (void)base, (void)bytes, (void)handle;
    CHECK(0);
}

int main(void) {
    char *ptr;
    void *out;
    size_t offset;
    dunnage_heap *other;
    begin_job();
    int is_odd = rank == 1, no_rank = ranks;
    FAILS(dunnage_heap_alloc(heap, 1, is_odd ? NULL : &out), DUNNAGE_ERROR_RANK_FAILED, "rank 1 failed: `out` is NULL");
    FAILS(dunnage_heap_alloc(heap, is_odd ? -1 : 1, &out), DUNNAGE_ERROR_RANK_FAILED, "negative number");
    FAILS(dunnage_heap_add_window(heap, is_odd ? (void *)pool : NULL), DUNNAGE_ERROR_RANK_FAILED, "not a dunnage_registrar");
    FAILS(dunnage_heap_remove_registrar(heap, NULL), DUNNAGE_ERROR_RANK_FAILED, "`name` is NULL");

    dunnage_heap_options options = DUNNAGE_INIT(dunnage_heap_options);
    options.peer_ranks = &no_rank, options.peer_count = 1;
    FAILS(dunnage_heap_create(group, &options, &other), DUNNAGE_ERROR_RANK_FAILED, "would be ignored");
    options.peers = DUNNAGE_PEERS_LISTED;
    FAILS(dunnage_heap_create(group, &options, &other), DUNNAGE_ERROR_RANK_FAILED, "there is no rank");

    OK(dunnage_heap_alloc(heap, 0, &out));
    CHECK(out == NULL);
    OK(dunnage_heap_reserve(heap, 3 * MIB));
    OK(dunnage_heap_alloc(heap, 1000, (void **)&ptr));
    CHECK(heap_stats().reserved_bytes == 4 * MIB && heap_stats().live_bytes == 1024);

    dunnage_registrar_ops ops = DUNNAGE_INIT(dunnage_registrar_ops);
    ops.register_region = refuse, ops.deregister_region = never;
    FAILS(dunnage_heap_add_registrar(heap, &ops, NULL, 0, 0), DUNNAGE_ERROR_RANK_FAILED, "`ops->name` is NULL");
    ops.name = "mine";
    FAILS(dunnage_heap_add_registrar(heap, &ops, NULL, 0, 3), DUNNAGE_ERROR_RANK_FAILED, "`handle_type` is 3");
    FAILS(dunnage_heap_add_registrar(heap, &ops, NULL, 0, 0), DUNNAGE_ERROR_RANK_FAILED, "returned 7");
    ops.max_bytes = MIB;
    FAILS(dunnage_heap_add_registrar(heap, &ops, NULL, 0, 0), DUNNAGE_ERROR_RANK_FAILED, "Leave its limits at zero");

    FAILS(dunnage_heap_window(heap, &out, registrar, &out, &offset), DUNNAGE_ERROR_INVALID_ARGUMENT, "not in this heap");
    FAILS(dunnage_heap_peer(heap, ptr, ranks, &out), DUNNAGE_ERROR_INVALID_ARGUMENT, "there is no rank");
    FAILS(dunnage_registrar_close(registrar), DUNNAGE_ERROR_BUSY, "lease");
    FAILS(dunnage_free(ptr + 8), DUNNAGE_ERROR_INTERIOR_POINTER, "Pass the start");
    OK(dunnage_mark_used(ptr, stream));
    OK(dunnage_pool_free_async(pool, ptr, stream));
    FAILS(dunnage_free_async(ptr, stream), DUNNAGE_ERROR_UNKNOWN_POINTER, "already freed");
    end_job();
}
