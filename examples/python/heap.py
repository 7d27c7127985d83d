"""Each rank writes straight into its neighbour's part of a symmetric heap.

mpirun -np 2 python heap.py
"""

import cupy
import dunnage
from cupy.cuda import nccl
from mpi4py import MPI


def main() -> None:
    world = MPI.COMM_WORLD
    device = (
        world.Split_type(MPI.COMM_TYPE_SHARED).rank % cupy.cuda.runtime.getDeviceCount()
    )
    cupy.cuda.Device(device).use()
    comm = nccl.NcclCommunicator(
        world.size, world.bcast(nccl.get_unique_id()), world.rank
    )

    with (
        dunnage.Pool(device) as pool,
        dunnage.Group(world, pool).heap(windows=[comm]) as heap,
    ):
        halo = heap.empty((4, 1024), "float32")
        cupy.from_dlpack(halo.peer((world.rank + 1) % world.size)).fill(world.rank)
        cupy.cuda.get_current_stream().synchronize()
        world.Barrier()
        sender = (world.rank - 1) % world.size
        assert (cupy.from_dlpack(halo) == sender).all()
        print(
            f"rank {world.rank}: has the halo of rank {sender}, at offset {heap.window(halo, comm)[1]} of a window"
        )


if __name__ == "__main__":
    main()
