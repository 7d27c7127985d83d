/* Stands in for the little of NVSHMEM that three_ways.c uses, with the demands of 3.4.5: a registration is collective,
 * takes one whole handle of just its own type and granularity, and gives a second address. */
#include <mpi.h>

#include "check.h"

enum { NVSHMEMX_INIT_WITH_MPI_COMM = 2, MOCK_GRANULARITY = 8 << 20, MOCK_CHUNKS = 8 };

typedef struct { void *mpi_comm; } nvshmemx_init_attr_t;
#define NVSHMEMX_INIT_ATTR_INITIALIZER {NULL}

static struct { CUdeviceptr alias; size_t bytes; } mock_chunks[MOCK_CHUNKS];
static int mock_pe, mock_pes, mock_device;

static inline CUmemAllocationHandleType mock_handle_type(void) {
    return getenv("NVSHMEM_CUMEM_HANDLE_TYPE") ? CU_MEM_HANDLE_TYPE_FABRIC : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
}

static inline CUdeviceptr mock_map(CUmemGenericAllocationHandle handle, size_t bytes) {
    CUdeviceptr address;
    CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, mock_device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    OK(cuMemAddressReserve(&address, bytes, 0, 0, 0));
    OK(cuMemMap(address, bytes, 0, handle, 0));
    OK(cuMemSetAccess(address, bytes, &access, 1));
    OK(cuMemRelease(handle));
    return address;
}

static inline void mock_unmap(CUdeviceptr address, size_t bytes) {
    OK(cuMemUnmap(address, bytes));
    OK(cuMemAddressFree(address, bytes));
}

static inline int nvshmemx_hostlib_init_attr(unsigned flags, nvshmemx_init_attr_t *attributes) {
    MPI_Comm comm = *(MPI_Comm *)attributes->mpi_comm;
    (void)flags;
    return MPI_Comm_rank(comm, &mock_pe) || MPI_Comm_size(comm, &mock_pes) || cuCtxGetDevice(&mock_device);
}

static inline void nvshmemx_hostlib_finalize(void) {
    for (int slot = 0; slot < MOCK_CHUNKS; slot++) CHECK(!mock_chunks[slot].alias);
}

static inline void *nvshmem_malloc(size_t bytes) {
    CUmemAllocationProp prop = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .requestedHandleTypes = mock_handle_type(),
                                .location = {CU_MEM_LOCATION_TYPE_DEVICE, mock_device}};
    CUmemGenericAllocationHandle handle;
    OK(cuMemCreate(&handle, 3 * MOCK_GRANULARITY, &prop, 0));
    (void)bytes;
    return (void *)mock_map(handle, 3 * MOCK_GRANULARITY);
}

static inline void nvshmem_free(void *ptr) { mock_unmap((CUdeviceptr)ptr, 3 * MOCK_GRANULARITY); }

static inline void *nvshmemx_buffer_register_symmetric(void *ptr, size_t bytes, int flags) {
    dunnage_pointer_info chunk = DUNNAGE_INIT(dunnage_pointer_info);
    CUmemGenericAllocationHandle handle;
    int slot = 0;
    OK(dunnage_classify(ptr, &chunk));
    CHECK(flags == 0 && chunk.base == ptr && chunk.bytes == bytes && bytes % MOCK_GRANULARITY == 0);
    CHECK(chunk.handle_types == (mock_handle_type() == CU_MEM_HANDLE_TYPE_FABRIC ? DUNNAGE_HANDLE_TYPE_FABRIC : DUNNAGE_HANDLE_TYPE_FD));
    while (mock_chunks[slot].alias) CHECK(++slot < MOCK_CHUNKS);
    OK(cuMemRetainAllocationHandle(&handle, ptr));
    mock_chunks[slot].alias = mock_map(handle, bytes);
    mock_chunks[slot].bytes = bytes;
    OK(MPI_Barrier(MPI_COMM_WORLD));
    return (void *)mock_chunks[slot].alias;
}

static inline int nvshmemx_buffer_unregister_symmetric(void *ptr, size_t bytes) {
    int slot = 0;
    OK(MPI_Barrier(MPI_COMM_WORLD));
    while (mock_chunks[slot].alias != (CUdeviceptr)ptr) CHECK(++slot < MOCK_CHUNKS);
    CHECK(mock_chunks[slot].bytes == bytes);
    mock_unmap(mock_chunks[slot].alias, bytes);
    mock_chunks[slot].alias = 0;
    return 0;
}

/* Every PE puts to the next at once, so the bytes can go round by MPI. A PE finds the target by its slot and offset. */
static inline void nvshmemx_putmem_on_stream(void *to, const void *from, size_t bytes, int pe, CUstream stream) {
    size_t place[2] = {0, 0};
    int before = (mock_pe + mock_pes - 1) % mock_pes;
    char *host = malloc(bytes);
    while ((place[1] = (CUdeviceptr)to - mock_chunks[place[0]].alias) >= mock_chunks[place[0]].bytes)
        CHECK(++place[0] < MOCK_CHUNKS);
    OK(cuMemcpyDtoHAsync(host, (CUdeviceptr)from, bytes, stream));
    OK(cuStreamSynchronize(stream));
    OK(MPI_Sendrecv_replace(place, sizeof place, MPI_BYTE, pe, 0, before, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
    OK(MPI_Sendrecv_replace(host, (int)bytes, MPI_BYTE, pe, 0, before, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
    OK(cuMemcpyHtoDAsync(mock_chunks[place[0]].alias + place[1], host, bytes, stream));
    OK(cuStreamSynchronize(stream));
    free(host);
}

static inline void nvshmemx_quiet_on_stream(CUstream stream) { (void)stream; }
