// One of RMM's suballocators over cudaMalloc. The build names it in RESOURCE.
#include <rmm/aligned.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <rmm/version_config.hpp>

#define QUOTE(text) #text
#define TEXT(macro) QUOTE(macro)

struct Peer {
    static constexpr const char *version = TEXT(RMM_VERSION_MAJOR) "." TEXT(RMM_VERSION_MINOR);
    static constexpr size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT;

    rmm::mr::RESOURCE resource;

    explicit Peer(size_t capacity)
        : resource(rmm::mr::cuda_memory_resource{}, rmm::align_up(capacity, size_t{2} << 20)) {}

    void *alloc(size_t bytes, cudaStream_t stream) { return resource.allocate(stream, bytes, alignment); }

    void free(void *address, size_t bytes, cudaStream_t stream) {
        resource.deallocate(stream, address, bytes, alignment);
    }
};

#include "allocator.hpp"
