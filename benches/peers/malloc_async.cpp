// cudaMallocAsync on the device's default pool, which is told never to release memory by itself.
#include <cuda_runtime_api.h>

#include <cstdint>
#include <stdexcept>

#define QUOTE(text) #text
#define TEXT(macro) QUOTE(macro)

static void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

struct Peer {
    static constexpr const char *version = "runtime " TEXT(CUDART_VERSION);

    cudaMemPool_t pool;

    explicit Peer(size_t) {
        uint64_t threshold = UINT64_MAX;
        check(cudaDeviceGetDefaultMemPool(&pool, 0));
        check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
    }

    ~Peer() noexcept(false) {
        check(cudaDeviceSynchronize());
        check(cudaMemPoolTrimTo(pool, 0));
    }

    void *alloc(size_t bytes, cudaStream_t stream) {
        void *address;
        check(cudaMallocAsync(&address, bytes, stream));
        return address;
    }

    void free(void *address, size_t, cudaStream_t stream) { check(cudaFreeAsync(address, stream)); }
};

#include "allocator.hpp"
