"""Trains a model in a dunnage MemPool that is registered with PyTorch's own communicator. One rank keeps it short."""

import ctypes

import libdunnage
import torch
import torch.distributed as dist

DEVICE = torch.device("cuda", 0)


def train() -> tuple[list[float], torch.nn.Module]:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1)]
    model = torch.nn.Sequential(*layers).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    losses = []
    for _ in range(50):
        inputs = torch.randn(512, 256, device=DEVICE)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        losses.append(loss.item())
    return losses, model


def main() -> None:
    dist.init_process_group(
        "nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=DEVICE
    )
    expected, _ = train()

    comm = dist.group.WORLD._get_backend(DEVICE)._comm_ptr()
    nccl = libdunnage.output("registrar_nccl", ctypes.c_void_p(comm), None)
    libdunnage.call(
        "pool_attach", libdunnage.output("default_pool", DEVICE.index), nccl
    )

    allocator = torch.cuda.CUDAPluggableAllocator(
        libdunnage.SONAME, "dunnage_torch_alloc", "dunnage_torch_free"
    )
    pool = torch.cuda.MemPool(allocator.allocator())
    # A MemPool serves the thread that entered it, so the backward pass stays on this one.
    with (
        torch.cuda.use_mem_pool(pool),
        torch.autograd.set_multithreading_enabled(False),
    ):
        losses, model = train()

    gradient = next(model.parameters()).grad.data_ptr()
    (registration,) = libdunnage.region_at(gradient)["registrations"]
    assert registration["handle"] != 0
    assert losses == expected and losses[-1] < losses[0]
    print(
        f"the same {len(losses)} losses, from {losses[0]:.2f} to {losses[-1]:.2f}, with {registration['name']}"
    )

    libdunnage.call("registrar_close", nccl)  # before the communicator goes
    assert libdunnage.region_at(gradient)["registrations"] == []
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
