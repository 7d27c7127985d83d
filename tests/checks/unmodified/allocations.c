/* What a program may rely on in cuMemAlloc memory. It passes on the driver alone too. */
#include "plain.h"

static CUcontext context;
static CUstream stream;

static size_t free_bytes(void) {
    size_t free, total;
    OK(cuMemGetInfo(&free, &total));
    return free;
}

static unsigned long long attribute(CUpointer_attribute which, CUdeviceptr address) {
    unsigned long long one = 0, other = 0;
    void *outputs[] = {&other};
    OK(cuPointerGetAttribute(&one, which, address));
    OK(cuPointerGetAttributes(1, &which, outputs, address));
    CHECK(one == other);
    return one;
}

static void buffers_are_aligned_and_describe_themselves(void) {
    size_t sizes[] = {1, 700, 700, MIB + 4, 2 * MIB, 37 * MIB}, bytes;
    CUdeviceptr all[6], base;
    unsigned long long last_id = 0;
    unsigned on = 1;
    for (int i = 0; i < 6; i++) {
        OK(cuMemAlloc(&all[i], sizes[i]));
        CUdeviceptr last = all[i] + sizes[i] - 1;
        CHECK(all[i] % 512 == 0);
        OK(cuMemGetAddressRange(&base, &bytes, last));
        CHECK(base == all[i] && bytes == sizes[i]);
        OK(cuMemGetAddressRange(NULL, NULL, last));
        CHECK(attribute(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, last) == all[i]);
        CHECK(attribute(CU_POINTER_ATTRIBUTE_RANGE_SIZE, last) == sizes[i]);
        CHECK(attribute(CU_POINTER_ATTRIBUTE_CONTEXT, last) == (size_t)context);
        CHECK(attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, last) == CU_MEMORYTYPE_DEVICE);
        CHECK(attribute(CU_POINTER_ATTRIBUTE_DEVICE_POINTER, last) == last);
        CHECK(attribute(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, last) == 1);
        CHECK(attribute(CU_POINTER_ATTRIBUTE_IS_MANAGED, last) == 0);
        CHECK(attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, last) != last_id);
        last_id = attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, all[i]);
    }
    OK(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, all[3]));
    /* New memory has a new identity, wherever it lies. */
    OK(cuMemFree(all[5]));
    OK(cuMemAlloc(&all[5], sizes[5]));
    CHECK(attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, all[5]) != last_id);
    for (int i = 0; i < 6; i++) OK(cuMemFree(all[i]));
}

static void rows_are_padded(void) {
    CUdeviceptr address;
    size_t pitch, bytes;
    for (size_t width = 1; width < 5000; width += 511) {
        OK(cuMemAllocPitch(&address, &pitch, width, 3, 4 << width % 3));
        OK(cuMemGetAddressRange(NULL, &bytes, address));
        CHECK(pitch == (width + 511) / 512 * 512 && address % 512 == 0 && bytes == 3 * pitch);
        OK(cuMemFree(address));
    }
    CHECK(cuMemAllocPitch(&address, &pitch, 100, 3, 5) == CUDA_ERROR_INVALID_VALUE);
}

static void mistakes_get_the_drivers_errors(void) {
    CUdeviceptr address, neighbour;
    CHECK(cuMemAlloc(&address, 0) == CUDA_ERROR_INVALID_VALUE && cuMemAlloc(NULL, 1) == CUDA_ERROR_INVALID_VALUE);
    CHECK(cuMemAlloc(&address, (size_t)900 << 30) == CUDA_ERROR_OUT_OF_MEMORY);
    CHECK(cuMemAlloc(&address, (size_t)1 << 45) == CUDA_ERROR_OUT_OF_MEMORY);
    OK(cuMemAlloc(&address, 4 * KIB));
    OK(cuMemAlloc(&neighbour, 4 * KIB));
    CHECK(cuMemFree(address + 512) == CUDA_ERROR_INVALID_VALUE);
    OK(cuMemFree(address));
    CHECK(cuMemFree(address) == CUDA_ERROR_INVALID_VALUE);
    OK(cuCtxSetCurrent(NULL));
    CHECK(cuMemAlloc(&address, 1) == CUDA_ERROR_INVALID_CONTEXT);
    OK(cuCtxSetCurrent(context));
    OK(cuMemFreeAsync(neighbour, stream));
    OK(cuStreamSynchronize(stream));
}

static void a_free_waits_for_other_streams(void) {
    CUdeviceptr busy, small, neighbour;
    OK(cuMemAlloc(&busy, 64 * MIB));
    OK(cuMemAlloc(&small, 1));
    OK(cuMemAlloc(&neighbour, 1));
    for (int i = 0; i < 200; i++) OK(cuMemsetD8Async(busy, 1, getenv("SCALE") ? 64 * MIB : 1, stream));
    OK(cuMemFree(small));
    OK(cuStreamQuery(stream));
    OK(cuMemFree(busy));
    OK(cuMemFree(neighbour));
}

static void a_relaxed_capture_survives(void) {
    CUdeviceptr before, during;
    CUgraph graph;
    OK(cuMemAlloc(&before, 100 * MIB));
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    OK(cuMemAlloc(&during, 200 * MIB));
    OK(cuMemsetD8Async(during, 0, 1, stream));
    OK(cuMemFree(before));
    free_bytes();
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuGraphDestroy(graph));
    OK(cuMemFree(during));
}

static void freed_memory_is_free(void) {
    CUdeviceptr address, rest;
    size_t before = free_bytes();
    OK(cuMemAlloc(&address, 128 * MIB));
    CHECK(before - free_bytes() >= 128 * MIB && before - free_bytes() <= 130 * MIB);
    OK(cuMemFree(address));
    CHECK(free_bytes() == before);
    /* Another allocator can have it without anyone having asked. */
    OK(cuMemAlloc(&address, 128 * MIB));
    OK(cuMemFree(address));
    size_t most = (before - 64 * MIB) / (2 * MIB) * (2 * MIB);
    unmap_handles(map_handles(0, 1, most, CU_MEM_HANDLE_TYPE_NONE), 1, most);
    /* The device can be filled. */
    OK(cuMemAlloc(&address, most));
    OK(cuMemAlloc(&rest, 32 * MIB));
    OK(cuMemFree(address));
    OK(cuMemFree(rest));
}

/* The driver takes memory back in pieces of 2 MiB, however the buffers that stay lie among the freed ones. */
static void buffers_that_stay_keep_little(size_t bytes) {
    CUdeviceptr all[256];
    size_t before = free_bytes();
    for (int i = 0; i < 256; i++) OK(cuMemAlloc(&all[i], bytes));
    for (int i = 0; i < 256; i++)
        if (i % 16) OK(cuMemFree(all[i]));
    CHECK(before - free_bytes() <= 17 * (bytes + 2 * MIB));
    for (int i = 0; i < 256; i += 16) OK(cuMemFree(all[i]));
}

static void a_free_on_another_devices_stream_returns_the_memory(void) {
    CUcontext other;
    CUstream abroad;
    CUdeviceptr address;
    if (use_device_of(1, &other) == 1) {
        OK(cuStreamCreate(&abroad, CU_STREAM_NON_BLOCKING));
        OK(cuCtxSetCurrent(context));
        size_t before = free_bytes();
        OK(cuMemAlloc(&address, 128 * MIB));
        OK(cuMemFreeAsync(address, abroad));
        OK(cuStreamSynchronize(abroad));
        CHECK(free_bytes() == before);
    } else {
        OK(cuDevicePrimaryCtxRelease(0));
    }
}

static void a_created_context_has_memory_of_its_own(void) {
    CUcontext created;
    CUdeviceptr address;
#if CUDA_VERSION >= 13000
    OK(cuCtxCreate(&created, NULL, 0, 0));
#else
    OK(cuCtxCreate(&created, 0, 0));
#endif
    OK(cuMemAlloc(&address, MIB));
    CHECK(attribute(CU_POINTER_ATTRIBUTE_CONTEXT, address) == (size_t)created);
    OK(cuCtxDestroy(created));
    OK(cuCtxSetCurrent(context));
}

static void memory_ends_with_its_context(int by_reset) {
    CUdeviceptr address;
    unsigned type;
    size_t before = free_bytes();
    OK(cuMemAlloc(&address, 1024 * MIB));
    if (by_reset) OK(cuDevicePrimaryCtxReset(0));
    OK(cuDevicePrimaryCtxRelease(0));
    use_device_of(0, &context);
    CHECK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) == CUDA_ERROR_INVALID_VALUE);
    CHECK(free_bytes() + 64 * MIB >= before && cuMemFree(address) == CUDA_ERROR_INVALID_VALUE);
}

int main(void) {
    CUdeviceptr address;
    CHECK(cuMemAlloc(&address, 1) == CUDA_ERROR_NOT_INITIALIZED);
    use_device_of(0, &context);
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    rows_are_padded();
    mistakes_get_the_drivers_errors();
    a_free_waits_for_other_streams();
    a_relaxed_capture_survives();
    freed_memory_is_free();
    buffers_that_stay_keep_little(MIB);
    buffers_that_stay_keep_little(4 * MIB);
    a_free_on_another_devices_stream_returns_the_memory();
    a_created_context_has_memory_of_its_own();
    memory_ends_with_its_context(1);
    memory_ends_with_its_context(0);
    buffers_are_aligned_and_describe_themselves();
    return 0;
}
