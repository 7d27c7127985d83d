"""PyTorch shares CUDA tensors with a child process, which writes to them. Run it under `dunnage run --zero-copy`."""

import ctypes
from typing import Any

import torch


def is_vmm(tensor: torch.Tensor) -> bool:
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    address = ctypes.c_void_p(tensor.data_ptr())
    status = driver.cuMemRetainAllocationHandle(ctypes.byref(handle), address)
    return status == 0 and driver.cuMemRelease(handle) == 0


def add_one(requests: Any, replies: Any) -> None:
    while (tensor := requests.get()) is not None:
        tensor += 1
        total = tensor.sum().item()
        del tensor
        replies.put(total)


def main() -> None:
    context = torch.multiprocessing.get_context("spawn")
    requests, replies = context.SimpleQueue(), context.Queue()
    child = context.Process(target=add_one, args=(requests, replies), daemon=True)
    child.start()
    for value, count in enumerate([10, 1000, 1 << 20, 1 << 24] * 3):
        tensor = torch.full((count + 3,), value, device="cuda")[3:]
        assert is_vmm(tensor), "the tensor was not served from a pool"
        requests.put(tensor)
        assert replies.get(timeout=30) == (value + 1) * count
        assert (tensor == value + 1).all()
        del tensor
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
    requests.put(None)
    child.join()
    assert child.exitcode == 0
    print("shared tensors are right")


if __name__ == "__main__":
    main()
