// Owning types: a pool attached to an NCCL communicator, and buffers that free themselves in stream order.
//
//     c++ workspace.cpp $(pkg-config --cflags --libs dunnage) -Wl,-rpath,$(dunnage paths lib) -lnccl -lcuda
//
// Without a GPU, add the package dunnage-sim in place of the last two. One rank keeps this short.
#include <cuda.h>
#include <nccl.h>

#include <dunnage.hpp>
#include <iostream>
#include <string>
#include <vector>

static void check(int status) {
    if (status != 0) throw std::runtime_error("CUDA or NCCL gave " + std::to_string(status));
}

static void gather(ncclComm_t comm, CUstream stream) {
    dunnage::pool pool(0);
    auto nccl = dunnage::registrar::nccl(comm);
    pool.attach(nccl);
    dunnage::bound_stream bound(pool, stream);

    for (int step = 1; step <= 10; step++) {
        std::vector<double> sent(100000 + step, step), received(sent.size());
        dunnage::buffer<double> send(bound, sent.size()), receive(bound, sent.size());
        check(cuMemcpyHtoDAsync(CUdeviceptr(send.data()), sent.data(), send.bytes(), stream));
        check(ncclAllGather(send.data(), receive.data(), send.size(), ncclDouble, comm, stream));
        check(cuMemcpyDtoHAsync(received.data(), CUdeviceptr(receive.data()), receive.bytes(), stream));
        check(cuStreamSynchronize(stream));
        if (received != sent) throw std::runtime_error("the wrong data arrived");
    }
    std::cout << pool.stats().allocations << " buffers took " << pool.stats().registrations << " registration(s)\n";
}

int main() try {
    CUcontext context;
    CUstream stream;
    ncclUniqueId id;
    ncclComm_t comm;
    check(cuInit(0));
    check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxSetCurrent(context));
    check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    check(ncclGetUniqueId(&id));
    check(ncclCommInitRank(&comm, 1, id, 0));
    gather(comm, stream);
    check(ncclCommDestroy(comm));
    check(cuStreamDestroy(stream));
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
