"""FSDP and isend on two ranks. It prints digests of the results, which must not depend on the allocator.

usage: whole_ranks.py native|whole|attached RANK STORE
"""

import contextlib
import hashlib
import sys
from collections.abc import Iterable

import dunnage
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy


def digest(tensors: Iterable[torch.Tensor]) -> str:
    return hashlib.sha256(
        b"".join(it.detach().cpu().numpy().tobytes() for it in tensors)
    ).hexdigest()[:16]


def layers() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(
        *(it for _ in range(6) for it in (torch.nn.Linear(1024, 1024), torch.nn.Tanh()))
    ).cuda()


def train(model: torch.nn.Module) -> list[torch.Tensor]:
    torch.manual_seed(1 + dist.get_rank())
    optimizer, losses = torch.optim.Adam(model.parameters()), []
    for _ in range(6):
        inputs = torch.randn(4096, 1024, device="cuda")
        loss = (model(inputs) - inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    assert losses[-1].isfinite() and losses[-1] != losses[0]
    return losses


def fsdp() -> str:
    model = FullyShardedDataParallel(
        layers(), auto_wrap_policy=ModuleWrapPolicy([torch.nn.Linear])
    )
    return digest([*train(model), *model.parameters()])


def fsdp2() -> str:
    model = layers()
    for part in (*model[::2], model):
        fully_shard(part)
    return digest([*train(model), *(it.to_local() for it in model.parameters())])


def isend() -> str:
    """The sender drops each tensor and fills new ones, while the receiver is late."""
    size, received = 1 << 22, []
    for step in range(8):
        if dist.get_rank() == 0:
            dist.isend(torch.full((size,), float(step), device="cuda"), 1)
            _others = [torch.full((size,), -1.0, device="cuda") for _ in range(4)]
        else:
            received.append(torch.empty(size, device="cuda"))
            torch.cuda._sleep(20_000_000)
            dist.recv(received[-1], 0)
    assert all((it == step).all() for step, it in enumerate(received))
    return digest(received)


def main(mode: str, rank: str, store: str) -> None:
    if mode != "native":
        dunnage.torch.install()
    device = torch.device("cuda", int(rank) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl", f"file://{store}", rank=int(rank), world_size=2, device_id=device
    )
    pool = dunnage.Pool.default(device.index)
    with (
        pool.attach(dist.group.WORLD)
        if mode == "attached"
        else contextlib.nullcontext()
    ):
        for case in fsdp, fsdp2, isend:
            print(f"rank {rank}, {case.__name__}: {case()}", flush=True)
        torch.cuda.synchronize()
    stats = pool.stats()
    assert (stats.allocations > 0, stats.registrations > 0) == (
        mode != "native",
        mode == "attached",
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
