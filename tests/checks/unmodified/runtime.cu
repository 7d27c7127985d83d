/* The CUDA runtime's kinds of memory, between two MPI ranks: one sends each kind, and the other receives into each.
 * With any argument, the communicator is non-blocking. */
#include <cuda_runtime.h>
#include <mpi.h>

#include <vector>

#include "plain.h"

const size_t WORDS = MIB, BYTES = 4 * WORDS;
__device__ unsigned variable[WORDS];

__global__ void fill(unsigned *words, unsigned salt) {
    size_t index = blockIdx.x * blockDim.x + threadIdx.x;
    words[index] = salt + index;
}

int main(int argc, char **argv) {
    int rank, devices;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    OK(cudaGetDeviceCount(&devices));
    OK(cudaSetDevice(rank % devices));
    ncclUniqueId id;
    ncclComm_t comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = argc == 1;
    if (rank == 0) OK(ncclGetUniqueId(&id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    ncclResult_t status = ncclCommInitRankConfig(&comm, 2, id, rank, &config);
    settle(status, comm);

    unsigned *kinds[6], salt = 0;
    size_t pitch;
    OK(cudaMalloc(&kinds[0], BYTES));
    OK(cudaMallocPitch(&kinds[1], &pitch, 1000, BYTES / 1000 + 1));
    OK(cudaMallocManaged(&kinds[2], BYTES));
    OK(cudaMallocAsync(&kinds[3], BYTES, 0));
    OK(cudaGetSymbolAddress((void **)&kinds[4], variable));
    OK(cudaMallocHost(&kinds[5], BYTES));
    OK(cudaDeviceSynchronize());
    cudaPointerAttributes attributes;
    OK(cudaPointerGetAttributes(&attributes, kinds[0] + 1));
    CHECK(attributes.type == cudaMemoryTypeDevice && attributes.devicePointer == kinds[0] + 1 && pitch == 1024);

    std::vector<unsigned> result(WORDS);
    /* A non-blocking communicator launches from a thread of its own, which has another per-thread stream. */
    for (cudaStream_t stream : {cudaStreamLegacy, config.blocking ? cudaStreamPerThread : 0})
        for (unsigned *from : kinds)
            for (unsigned *to : kinds) {
                salt += 1000;
                if (rank == 0) {
                    fill<<<WORDS / 256, 256, 0, stream>>>(from, salt);
                    settle(ncclSend(from, WORDS, ncclUint32, 1, comm, stream), comm);
                } else {
                    settle(ncclRecv(to, WORDS, ncclUint32, 0, comm, stream), comm);
                    OK(cudaMemcpyAsync(result.data(), to, BYTES, cudaMemcpyDefault, stream));
                }
                OK(cudaStreamSynchronize(stream));
                for (size_t i = 0; rank == 1 && i < WORDS; i++) CHECK(result[i] == salt + i);
            }
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 32, 0)
    ncclCollConfig_t options = NCCL_COLLCONFIG_INITIALIZER;
    unsigned *operand = kinds[2 * rank];
    fill<<<WORDS / 256, 256>>>(operand, 1);
    settle(ncclReduceConfig(operand, operand, WORDS, ncclUint32, ncclSum, 1, comm, 0, &options), comm);
    settle(ncclBroadcastConfig(operand, operand, WORDS, ncclUint32, 1, comm, 0, &options), comm);
    OK(cudaMemcpy(result.data(), operand, BYTES, cudaMemcpyDefault));
    for (size_t i = 0; i < WORDS; i++) CHECK(result[i] == 2 * (1 + i));
#endif
    settle(ncclCommFinalize(comm), comm);
    OK(ncclCommDestroy(comm));
    OK(cudaDeviceReset());
    CHECK(cudaFree(kinds[0]) == cudaErrorInvalidValue);
    OK(cudaMalloc(&kinds[0], BYTES));
    OK(cudaMemset(kinds[0], 0, BYTES));
    OK(cudaFree(kinds[0]));
    return MPI_Finalize();
}
