/* A heap that was destroyed while a graph held one of its buffers stands in nobody's way once that graph has gone. */
#include <dunnage_sim.h>

#include "job.h"

static dunnage_pool *own;

/* Leaves such a heap of 128 MiB in a new pool of 256. */
static void leave_a_heap(dunnage_registrar *window) {
    dunnage_pool_options options = DUNNAGE_INIT(dunnage_pool_options);
    dunnage_group *its_group;
    dunnage_heap *late;
    CUgraph graph;
    void *buffer;
    options.limit = 256 * MIB;
    OK(dunnage_pool_create(rank % 2, &options, &own));
    OK(dunnage_group_mpi(own, MPI_COMM_WORLD, &its_group));
    OK(dunnage_heap_create(its_group, NULL, &late));
    if (window) OK(dunnage_heap_add_window(late, window));
    OK(dunnage_heap_alloc(late, 128 * MIB, &buffer));
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    OK(dunnage_free_async(buffer, stream));
    OK(cuStreamEndCapture(stream, &graph));
    OK(dunnage_heap_destroy(late));
    OK(dunnage_group_destroy(its_group));
    OK(cuGraphDestroy(graph));
}

int main(void) {
    void *buffer;
    begin_job();
    OK(dunnage_heap_remove_window(heap, registrar));

    leave_a_heap(NULL);
    OK(dunnage_pool_destroy(own));

    leave_a_heap(NULL);
    OK(dunnage_alloc(own, 200 * MIB, &buffer));
    OK(dunnage_free(buffer));
    OK(dunnage_pool_destroy(own));

    leave_a_heap(NULL);
    OK(dunnage_pool_give_up(own));
    CHECK(dunnage_sim_count("mappings") == 0);

    leave_a_heap(registrar);
    OK(dunnage_registrar_close(registrar));
    OK(dunnage_pool_destroy(own));
    return MPI_Finalize();
}
