"""Trains a model in a dunnage MemPool that is registered with PyTorch's own communicator. One rank keeps it short."""

import dunnage
import torch
import torch.distributed as dist

DEVICE = torch.device("cuda", 0)


def train() -> list[float]:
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
    return losses


def main() -> None:
    dist.init_process_group(
        "nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=DEVICE
    )
    expected = train()

    pool = dunnage.Pool.default(DEVICE.index)
    with pool.attach(dist.group.WORLD):  # It ends before the communicator does.
        tensors = dunnage.torch.mem_pool()
        # A MemPool serves the thread that entered it, so the backward pass stays on this one.
        with (
            torch.cuda.use_mem_pool(tensors),
            torch.autograd.set_multithreading_enabled(False),
        ):
            losses = train()
        stats = pool.stats()
    dist.destroy_process_group()

    assert losses == expected and losses[-1] < losses[0] and stats.registrations > 0
    print(
        f"the same {len(losses)} losses, from {losses[0]:.2f} to {losses[-1]:.2f}, in {stats.chunks} registered chunks"
    )


if __name__ == "__main__":
    main()
