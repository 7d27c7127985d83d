// An RMM device_buffer in a dunnage pool. It needs a GPU, and RMM's headers with the CCCL that they come with.
//
//     nvcc -std=c++20 rmm_buffer.cu $(pkg-config --cflags --libs dunnage) -I$RMM/include/rapids -I$RMM/include -lrmm
#include <dunnage.hpp>
#include <iostream>
#include <numeric>
#include <rmm/cuda_stream.hpp>
#include <rmm/device_buffer.hpp>
#include <vector>

static_assert(cuda::mr::resource_with<dunnage::memory_resource, cuda::mr::device_accessible>);

__global__ void square(long *values) {
    long &value = values[blockIdx.x * blockDim.x + threadIdx.x];
    value *= value;
}

int main() {
    dunnage::pool pool(0);
    rmm::cuda_stream stream;
    std::vector<long> values(1 << 20);
    std::iota(values.begin(), values.end(), 0);
    {
        rmm::device_buffer buffer(values.data(), values.size() * sizeof(long), stream, dunnage::memory_resource(pool));
        square<<<values.size() / 256, 256, 0, stream.value()>>>(static_cast<long *>(buffer.data()));
        cudaMemcpyAsync(values.data(), buffer.data(), buffer.size(), cudaMemcpyDefault, stream.value());
        stream.synchronize();
        if (pool.stats().live_bytes != buffer.size()) return 1;
    }
    for (long i = 0; i < long(values.size()); i++) {
        if (values[i] != i * i) return 1;
    }
    std::cout << "RMM squared " << values.size() << " numbers in dunnage's memory\n";
    return pool.stats().live_buffers != 0;
}
