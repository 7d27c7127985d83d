/* Two ranks swap GPU buffers through an MPI that is not CUDA-aware. MPI only ever sees pinned bounce buffers.
 *
 *     mpicc exchange.c $(pkg-config --cflags --libs dunnage) -Wl,-rpath,$(dunnage paths lib) -o exchange
 *     mpirun -np 2 ./exchange [DEVICES]
 *
 * Rank r uses device r % DEVICES; by default both use device 0.
 */
#include <dunnage.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { EAGER_BYTES = 8192, FRAGMENT_BYTES = 1 << 20 };

static void check(dunnage_status status) {
    if (status == DUNNAGE_OK) return;
    fprintf(stderr, "dunnage: %s\n", dunnage_last_error());
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void swap(const dunnage_bounce *sent, const dunnage_bounce *landing, int peer) {
    MPI_Sendrecv(sent->ptr, (int)sent->bytes, MPI_BYTE, peer, 0, landing->ptr, (int)landing->bytes, MPI_BYTE, peer, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

/* A small message goes in one piece, and on arrival straight into device memory. */
static void exchange_eager(dunnage_bounce_pool *bounces, void *to, const void *from, size_t bytes, int peer) {
    dunnage_bounce sent, landing;
    check(dunnage_bounce_pack(bounces, from, bytes, NULL, &sent));
    check(dunnage_bounce_take(bounces, 1, &landing));
    swap(&sent, &landing, peer);
    check(dunnage_bounce_unpack(&landing, 0, to, bytes, NULL, NULL));
    check(dunnage_bounce_release(&sent));
    check(dunnage_bounce_release(&landing));
}

/* While MPI moves one fragment, the GPU copies later ones out and earlier ones in. */
static void exchange_pipelined(dunnage_bounce_pool *bounces, void *to, const void *from, size_t bytes, int peer) {
    dunnage_pipeline *sending, *receiving;
    check(dunnage_pipeline_send(bounces, from, bytes, NULL, &sending));
    check(dunnage_pipeline_receive(bounces, to, bytes, NULL, &receiving));
    for (;;) {
        dunnage_bounce sent, landing;
        check(dunnage_pipeline_next(sending, 1, &sent));
        if (sent.bytes == 0) break;
        check(dunnage_pipeline_next(receiving, 1, &landing));
        swap(&sent, &landing, peer);
        check(dunnage_bounce_release(&sent));
        check(dunnage_pipeline_commit(receiving, &landing));
    }
    check(dunnage_pipeline_finish(sending));
    check(dunnage_pipeline_finish(receiving));
}

static unsigned char byte_of(int rank, size_t index) { return (unsigned char)(index % 251 + (size_t)rank * 100); }

/* Returns how many bytes arrived wrong. */
static size_t exchange(dunnage_pool *pool, dunnage_bounce_pool *bounces, size_t bytes, int rank) {
    const int peer = 1 - rank;
    unsigned char *host = malloc(bytes);
    if (!host) MPI_Abort(MPI_COMM_WORLD, 1);
    void *from, *to;
    check(dunnage_alloc(pool, bytes, &from));
    check(dunnage_alloc(pool, bytes, &to));
    for (size_t index = 0; index < bytes; index++) host[index] = byte_of(rank, index);
    check(dunnage_copy(from, host, bytes));

    (bytes <= EAGER_BYTES ? exchange_eager : exchange_pipelined)(bounces, to, from, bytes, peer);

    size_t wrong = 0;
    check(dunnage_copy(host, to, bytes));
    for (size_t index = 0; index < bytes; index++) wrong += host[index] != byte_of(peer, index);
    printf("rank %d: %zu bytes, %s, %zu wrong\n", rank, bytes, bytes <= EAGER_BYTES ? "eager" : "pipelined", wrong);
    check(dunnage_free(from));
    check(dunnage_free(to));
    free(host);
    return wrong;
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const int devices = argc > 1 ? atoi(argv[1]) : 1;
    if (ranks != 2 || devices < 1) {
        fprintf(stderr, "usage: mpirun -np 2 %s [DEVICES]\n", argv[0]);
        MPI_Abort(MPI_COMM_WORLD, 2);
    }

    dunnage_pool *pool;
    dunnage_bounce_pool *bounces;
    dunnage_bounce_options options = DUNNAGE_INIT(dunnage_bounce_options);
    options.buffer_bytes = FRAGMENT_BYTES;
    check(dunnage_pool_create(rank % devices, NULL, &pool));
    check(dunnage_bounce_pool_create(rank % devices, &options, &bounces));

    const size_t sizes[] = {1, EAGER_BYTES, EAGER_BYTES + 1, 24 * FRAGMENT_BYTES + 7};
    size_t wrong = 0;
    for (size_t index = 0; index < sizeof sizes / sizeof *sizes; index++) wrong += exchange(pool, bounces, sizes[index], rank);

    check(dunnage_bounce_pool_destroy(bounces));
    check(dunnage_pool_destroy(pool));
    MPI_Finalize();
    return wrong != 0;
}
