/* What the programs in this folder share. None of them knows of dunnage, and all run on a GPU as on the stand-ins. */
#ifndef PLAIN_H
#define PLAIN_H

#include <cuda.h>
#include <nccl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

static inline void check_that(int holds, const char *what, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
    _Exit(1);
}

#define CHECK(condition) check_that(!!(condition), #condition, __FILE__, __LINE__)
#define OK(call) CHECK((int)(call) == 0)

/* Makes the primary context of a rank's device current, and gives that device. */
static inline int use_device_of(int rank, CUcontext *context) {
    int devices;
    OK(cuInit(0));
    OK(cuDeviceGetCount(&devices));
    OK(cuDevicePrimaryCtxRetain(context, rank % devices));
    OK(cuCtxSetCurrent(*context));
    return rank % devices;
}

/* Takes the status of a call on a communicator that may be non-blocking, and waits for the call's end. */
static inline void settle(ncclResult_t status, ncclComm_t comm) {
    CHECK(status == ncclSuccess || status == ncclInProgress);
    do OK(ncclCommGetAsyncError(comm, &status));
    while (status == ncclInProgress);
    OK(status);
}

#ifndef __cplusplus
/* Maps `handles` physical handles of `each` bytes in a row, at reserved addresses. */
static inline CUdeviceptr map_at(CUdeviceptr base, int device, int handles, size_t each, CUmemAllocationHandleType types) {
    CUmemAllocationProp prop = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .requestedHandleTypes = types};
    CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    prop.location = access.location;
    for (int i = 0; i < handles; i++) {
        CUmemGenericAllocationHandle handle;
        OK(cuMemCreate(&handle, each, &prop, 0));
        OK(cuMemMap(base + i * each, each, 0, handle, 0));
        OK(cuMemRelease(handle));
    }
    OK(cuMemSetAccess(base, handles * each, &access, 1));
    return base;
}

static inline CUdeviceptr map_handles(int device, int handles, size_t each, CUmemAllocationHandleType types) {
    CUdeviceptr base;
    OK(cuMemAddressReserve(&base, handles * each, 0, 0, 0));
    return map_at(base, device, handles, each, types);
}

static inline void unmap_handles(CUdeviceptr base, int handles, size_t each) {
    for (int i = 0; i < handles; i++) OK(cuMemUnmap(base + i * each, each));
    OK(cuMemAddressFree(base, handles * each));
}
#endif

#endif
