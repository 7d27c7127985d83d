/* Legacy IPC between a process and its child, which has another GPU if there is one. The argument names the memory:
 * `malloc`, `vmm`, or `pool` if this is built with LINKED. Only `malloc` works without `dunnage run --ipc`. */
#define _DEFAULT_SOURCE
#include <dirent.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "plain.h"
#ifdef LINKED
#include <dunnage.h>
static dunnage_pool *pool;
#endif

#define LARGE (512 * MIB)

enum { OPEN, REFUSE, CLOSE, RESET };
typedef struct {
    int verb, value;
    size_t offset;
    CUipcMemHandle handle;
} Request;

static const char *kind;
static CUcontext context;
static int channel;

static int is(const char *name) { return strcmp(kind, name) == 0; }

static size_t whole(size_t bytes) { return (bytes + 2 * MIB - 1) / (2 * MIB) * 2 * MIB; }

static CUdeviceptr allocate(size_t bytes) {
    CUdeviceptr address = 0;
    if (is("malloc")) OK(cuMemAlloc(&address, bytes));
    if (is("vmm")) address = map_handles(0, 1, whole(bytes), CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
#ifdef LINKED
    if (is("pool")) OK(dunnage_alloc(pool, bytes, (void **)&address));
#endif
    return address;
}

static void release(CUdeviceptr address, size_t bytes) {
    if (is("malloc")) OK(cuMemFree(address));
    if (is("vmm")) unmap_handles(address, 1, whole(bytes));
#ifdef LINKED
    if (is("pool")) OK(dunnage_free((void *)address) || dunnage_pool_trim(pool, 0));
#endif
}

static int entries(const char *path) {
    int count = -2;
    DIR *folder = opendir(path);
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static size_t free_bytes(void) {
    size_t bytes, total;
    OK(cuMemGetInfo(&bytes, &total));
    return bytes;
}

static int byte_at(CUdeviceptr address) {
    unsigned char value;
    OK(cuMemcpyDtoH(&value, address, 1));
    return value;
}

static void put_byte(CUdeviceptr address, int value) { OK(cuMemsetD8(address, (unsigned char)value, 1) || cuCtxSynchronize()); }

/* Opens handles, checks a byte and adds one to it, and closes all when it is told to. It answers with its descriptors. */
static void importer(int device) {
    CUdeviceptr opened[8], again;
    int count = 0;
    for (Request request; read(channel, &request, sizeof request) == sizeof request;) {
        if (request.verb == OPEN) {
            OK(cuIpcOpenMemHandle(&opened[count], request.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
            OK(cuIpcOpenMemHandle(&again, request.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
            CHECK(again == opened[count++]);
            OK(cuIpcCloseMemHandle(again));
            CHECK(byte_at(again + request.offset) == request.value);
            put_byte(again + request.offset, request.value + 1);
        } else if (request.verb == REFUSE) {
            CHECK(cuIpcOpenMemHandle(&again, request.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) != CUDA_SUCCESS);
        } else if (request.verb == CLOSE) {
            while (count) OK(cuIpcCloseMemHandle(opened[--count]));
            CHECK(cuIpcCloseMemHandle(opened[0]) != CUDA_SUCCESS);
        } else {
            count = 0;
            OK(cuDevicePrimaryCtxReset(device));
            use_device_of(device, &context);
        }
        int descriptors = entries("/proc/self/fd");
        CHECK(write(channel, &descriptors, sizeof descriptors) == sizeof descriptors);
    }
}

static int ask(Request request) {
    int descriptors;
    CHECK(write(channel, &request, sizeof request) == sizeof request);
    CHECK(read(channel, &descriptors, sizeof descriptors) == sizeof descriptors);
    return descriptors;
}

/* As MPI does it: with the handle of any address, and its offset from the base that the driver gives. */
static Request share(CUdeviceptr address, int value) {
    CUdeviceptr base;
    CUipcMemHandle of_base;
    Request request = {.verb = OPEN, .value = value};
    OK(cuIpcGetMemHandle(&request.handle, address));
    OK(cuMemGetAddressRange(&base, NULL, address));
    OK(cuIpcGetMemHandle(&of_base, base));
    CHECK(memcmp(&of_base, &request.handle, sizeof of_base) == 0);
    request.offset = address - base;
    put_byte(address, value);
    ask(request);
    CHECK(byte_at(address) == value + 1);
    return request;
}

static void looks_like_malloc(CUdeviceptr address) {
    CUcontext owner = NULL;
    unsigned is_capable = 0, on = 1, flags;
    CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE};
    void *outs[] = {&owner, &is_capable};
    OK(cuPointerGetAttributes(2, attributes, outs, address));
    CHECK(owner == context && is_capable);
    OK(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, address));
    CHECK(owner == context);
    OK(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address));
    OK(cuCtxGetFlags(&flags));
    CHECK(is("malloc") || flags & CU_CTX_SYNC_MEMOPS);
}

/* MPI must keep its slow path for these. */
static void stay_unshared(void) {
    CUipcMemHandle handle;
    CUdeviceptr others[] = {map_handles(0, 2, 2 * MIB, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR), map_handles(0, 1, 2 * MIB, 0)};
    for (int index = 0; index < 2; index++) {
        unsigned is_capable = 0;
        OK(cuPointerGetAttribute(&is_capable, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, others[index]));
        CHECK(!is_capable && cuIpcGetMemHandle(&handle, others[index]) == CUDA_ERROR_INVALID_VALUE);
    }
}

static void exporter(void) {
    CUdeviceptr small[3];
    for (int index = 0; index < 3; index++) small[index] = allocate(4 * KIB);
    looks_like_malloc(small[1]);
    stay_unshared();
    for (int index = 0; index < 3; index++) {
        /* Ordinary programs pass what they allocated, and expect that back. */
        CHECK(share(small[index], 10 * index).offset == 0 || is("pool"));
        share(small[index] + 1000, 10 * index + 5);
    }
    ask((Request){.verb = CLOSE});

    /* MPI closes a peer's old memory only when new memory takes its address. */
    CUdeviceptr first = 0;
    int descriptors[2], returns = 0;
    Request request;
    for (int round = 0; round < 40; round++) {
        CUdeviceptr address = allocate(40 * MIB);
        returns += address == first;
        first = round == 0 ? address : first;
        request = share(address + 39 * MIB, round);
        descriptors[round > 3] = ask((Request){.verb = CLOSE}) + entries("/proc/self/fd");
        release(address, 40 * MIB);
    }
    /* The thread that serves may not have closed its last connection and descriptor yet. */
    CHECK(returns > 0 && descriptors[1] <= descriptors[0] + 2);

    if (!is("malloc")) {
        request.verb = REFUSE;
        CUdeviceptr successor = allocate(40 * MIB);
        ask(request);
        /* No part of a handle but the size and the offset can be changed to get other memory. */
        request = share(successor, 1);
        ask((Request){.verb = CLOSE});
        request.verb = REFUSE;
        request.handle.reserved[40] ^= 1;
        ask(request);
    }

    for (int verb = CLOSE; verb <= RESET; verb++) {
        size_t before = free_bytes();
        CUdeviceptr address = allocate(LARGE);
        share(address, 7);
        release(address, LARGE);
        CHECK(free_bytes() < before - LARGE / 2);
        ask((Request){.verb = verb});
        CHECK(free_bytes() > before - LARGE / 2);
    }
}

int main(int argc, char **argv) {
    int ends[2], status;
    CHECK(argc == 2 && socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    pid_t child = fork();
    kind = argv[1], channel = ends[child == 0];
    close(ends[child != 0]);
    int device = use_device_of(child == 0, &context);
    if (child == 0) return importer(device), 0;
#ifdef LINKED
    OK(dunnage_pool_create(0, NULL, &pool));
    dunnage_pointer_info foreign = DUNNAGE_INIT(dunnage_pointer_info);
    OK(dunnage_classify((void *)map_handles(0, 1, 2 * MIB, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR), &foreign));
    CHECK(foreign.kind == DUNNAGE_MEMORY_VMM);
#endif
    exporter();
    close(channel);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    return 0;
}
