"""A distributed 2D FFT in CuPy, whose exchange is zero copy. Only the four lines marked below know of dunnage.

mpirun -np 2 python cupy_fft.py
"""

from typing import Any

import cupy
import dunnage  # 1
from cupy.cuda import nccl


def fft2(rows: Any, comm: Any) -> Any:
    """From this rank's rows of a square complex64 matrix to its columns of the transform."""
    ranks, (mine, n) = comm.size(), rows.shape
    sent = cupy.fft.fft(rows, axis=1).reshape(mine, ranks, mine).swapaxes(0, 1).copy()
    received, stream = cupy.empty_like(sent), cupy.cuda.get_current_stream().ptr
    nccl.groupStart()
    for peer in range(ranks):
        comm.send(sent[peer].data.ptr, sent[peer].nbytes, nccl.NCCL_UINT8, peer, stream)
        comm.recv(
            received[peer].data.ptr,
            received[peer].nbytes,
            nccl.NCCL_UINT8,
            peer,
            stream,
        )
    nccl.groupEnd()
    return cupy.fft.fft(received.reshape(n, mine), axis=0)


def problem(n: int, rank: int, ranks: int) -> tuple[Any, Any]:
    """This rank's rows of a random matrix, and the columns that it should get."""
    real, imaginary = cupy.random.RandomState(1).standard_normal(
        (2, n, n), dtype="float32"
    )
    matrix, part = (
        real + 1j * imaginary,
        slice(rank * n // ranks, (rank + 1) * n // ranks),
    )
    return matrix[part].copy(), cupy.fft.fft2(matrix)[:, part].copy()


def error(result: Any, expected: Any) -> float:
    return float(abs(result - expected).max() / abs(expected).max())


def main() -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    device = (
        world.Split_type(MPI.COMM_TYPE_SHARED).rank % cupy.cuda.runtime.getDeviceCount()
    )
    cupy.cuda.Device(device).use()
    comm = nccl.NcclCommunicator(
        world.size, world.bcast(nccl.get_unique_id()), world.rank
    )

    pool = dunnage.Pool(device)  # 2
    cupy.cuda.set_allocator(dunnage.cupy.allocator(pool))  # 3
    with pool.attach(comm):  # 4
        rows, expected = problem(1024 * world.size, world.rank, world.size)
        worst = max(error(fft2(rows, comm), expected) for _ in range(3))
    assert worst < 1e-5, worst
    print(f"rank {world.rank}: right to {worst:.0e}")


if __name__ == "__main__":
    main()
