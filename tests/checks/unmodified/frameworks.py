"""Two ranks of PyTorch, CuPy or JAX that know nothing of dunnage. Each prints its results exactly.

usage: frameworks.py torch|cupy|jax, with RANK, MASTER_ADDR and MASTER_PORT set as torchrun sets them
"""

import hashlib
import os
import sys
from typing import Any

RANK = int(os.environ["RANK"])


def show(name: str, value: Any) -> None:
    os.write(1, f"result {RANK} {name}: {value}\n".encode())


def digest(array: Any) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()[:16]


def with_torch() -> None:
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    device = torch.device("cuda", RANK % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    second = dist.new_group([0, 1])

    def sharded(model: Any) -> Any:
        for layer in model[::2]:
            fully_shard(layer)
        return fully_shard(model)

    def ddp_on_second(model: Any) -> Any:
        return torch.nn.parallel.DistributedDataParallel(model, process_group=second)

    wrappers: dict[str, Any] = {
        "ddp": torch.nn.parallel.DistributedDataParallel,
        "ddp on a second group": ddp_on_second,
        "fsdp": FullyShardedDataParallel,
        "fsdp2": sharded,
    }
    for name, wrap in wrappers.items():
        torch.manual_seed(1)
        sizes = [(1024, 4096), (4096, 4096), (4096, 1024)]
        pairs = [(torch.nn.Linear(*size), torch.nn.Tanh()) for size in sizes]
        layers = [layer for pair in pairs for layer in pair]
        model = wrap(torch.nn.Sequential(*layers).to(device))
        optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
        torch.manual_seed(2 + RANK)
        batch, losses = torch.randn(64, 1024, device=device), []
        for step in range(6):
            loss = (model(batch) - batch.tanh()).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
            if step == 3:
                torch.cuda.empty_cache()
        assert losses[-1] < losses[0], losses
        show(name, [loss.hex() for loss in losses])

    mine = torch.arange(1 << 22, device=device, dtype=torch.float32) + RANK
    everyone, swapped = mine.new_empty(1 << 23), torch.empty_like(mine)

    def exchange() -> None:
        dist.all_to_all_single(swapped, mine)
        dist.all_reduce(swapped)
        dist.all_gather_into_tensor(everyone, swapped)

    exchange()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        exchange()
        doubled = everyone * 2
    for _ in range(3):
        mine += 1
        graph.replay()
        show("graph", digest(doubled.cpu().numpy()))
    del graph

    before = torch.cuda.memory_stats()
    tensor = torch.empty(1 << 28, device=device)
    after = torch.cuda.memory_stats()
    key = "allocated_bytes.all.current"
    assert after[key] - before[key] == tensor.nbytes
    assert any(part["total_size"] >= 1 << 30 for part in torch.cuda.memory_snapshot())
    dist.destroy_process_group()


def with_cupy() -> None:
    import cupy
    from cupyx.distributed import init_process_group

    cupy.cuda.Device(RANK % cupy.cuda.runtime.getDeviceCount()).use()
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    comm = init_process_group(2, RANK, host=host, port=port)
    for round in range(3):
        mine = cupy.sin(cupy.arange(1 << 22, dtype="f").reshape(2, -1) + RANK + round)
        swapped, total = cupy.empty_like(mine), cupy.empty_like(mine)
        comm.all_to_all(mine, swapped)
        comm.all_reduce(swapped, total)
        comm.broadcast(swapped, root=1)
        show("cupy", [digest(swapped.get()), digest(cupy.fft.rfft(total).get())])
        del mine, swapped, total
        cupy.get_default_memory_pool().free_all_blocks()
        if RANK == round:
            cupy.cuda.set_allocator(cupy.cuda.malloc_managed)
    comm.barrier()


def with_jax() -> None:
    import jax
    import numpy

    address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(
        address, 2, RANK, local_device_ids=[0], coordinator_bind_address=address
    )

    def exchange(mine: Any) -> Any:
        swapped = jax.lax.all_to_all(jax.numpy.sin(mine), "ranks", 0, 0)
        return jax.lax.all_gather(jax.lax.psum(swapped, "ranks") + swapped, "ranks")

    mine = numpy.arange(1 << 22, dtype="f").reshape(1, 2, -1) + RANK
    parallel = jax.pmap(exchange, axis_name="ranks")
    for round in range(3):
        result = parallel(mine + round).addressable_data(0)
        show("jax", digest(numpy.asarray(result)))


{"torch": with_torch, "cupy": with_cupy, "jax": with_jax}[sys.argv[1]]()
