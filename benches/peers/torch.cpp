// PyTorch's caching allocator. There is one per process, so only one Peer may live at a time.
#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/headeronly/version.h>

#include <stdexcept>

namespace caching = c10::cuda::CUDACachingAllocator;

struct Peer {
    static constexpr const char *version = TORCH_VERSION;

    explicit Peer(size_t) {
        caching::init(c10::cuda::device_count_ensure_non_zero());
        if (caching::name() != "native") {
            throw std::runtime_error("the environment selects another allocator. Unset PYTORCH_CUDA_ALLOC_CONF.");
        }
        caching::resetPeakStats(0);
    }

    ~Peer() noexcept(false) { caching::emptyCache(); }

    void *alloc(size_t bytes, cudaStream_t stream) { return caching::raw_alloc_with_stream(bytes, stream); }

    void free(void *address, size_t, cudaStream_t) { caching::raw_delete(address); }
};

#include "allocator.hpp"

EXPORT bool peer_peak_reserved(Peer *, size_t *out) {
    constexpr auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return succeeds([&] { *out = caching::getDeviceStats(0).reserved_bytes[all].peak; });
}
