"""The adapters with the real frameworks, one case for each process. The script sets a limit of 2 GiB."""

import gc
import sys
import threading
import time
import unittest
from typing import Any

import dunnage

TOO_MUCH = 3 << 30
check = unittest.TestCase()
pool = dunnage.Pool.default(0)


def mempool() -> None:
    import torch

    tensors = dunnage.torch.mem_pool()
    with torch.cuda.use_mem_pool(tensors):
        with check.assertRaises(torch.OutOfMemoryError):
            torch.empty(TOO_MUCH, dtype=torch.uint8, device="cuda")
        assert torch.ones(1 << 20, device="cuda").sum().item() == 1 << 20
    assert pool.stats().live_bytes > 0
    del tensors
    gc.collect()
    torch.cuda.empty_cache()
    assert pool.stats().live_bytes == 0
    with check.assertRaisesRegex(RuntimeError, "before it first uses a GPU"):
        dunnage.torch.install()


def read_on_a_slow_stream(torch: Any) -> list[float]:
    """What a stream reads from a tensor that was recorded before that work was queued, and freed before it ran."""
    side, size = torch.cuda.Stream(), 1 << 20
    result, source = (
        torch.zeros(size, device="cuda"),
        torch.full((size,), 1.0, device="cuda"),
    )
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    source.record_stream(side)
    time.sleep(0.1)
    with torch.cuda.stream(side):
        torch.cuda._sleep(400_000_000)
        result.copy_(source)
    del source
    _others = [torch.full((size,), 2.0, device="cuda") for _ in range(16)]
    torch.cuda.synchronize()
    return result.unique().tolist()


def unrecorded() -> None:
    """Shows that the check of record_stream can fail: the bare C pair does not hear of it."""
    import torch

    torch.cuda.change_current_allocator(
        torch.cuda.CUDAPluggableAllocator(
            "libdunnage.so.0", "dunnage_torch_alloc", "dunnage_torch_free"
        )
    )
    assert read_on_a_slow_stream(torch) != [1.0]


def whole() -> None:
    import torch

    dunnage.torch.install()
    assert read_on_a_slow_stream(torch) == [1.0]

    with check.assertRaisesRegex(torch.OutOfMemoryError, "CUDA out of memory.*limit"):
        torch.empty(TOO_MUCH, dtype=torch.uint8, device="cuda")
    weight = torch.ones(1, device="cuda", requires_grad=True)
    weight.register_hook(lambda grad: grad + grad.new_zeros(TOO_MUCH).sum())
    with check.assertRaises(torch.OutOfMemoryError):  # on autograd's thread
        (2 * weight).sum().backward()
    assert torch.ones(1 << 20, device="cuda").sum().item() == 1 << 20

    graph, given = torch.cuda.CUDAGraph(), torch.ones(1 << 20, device="cuda")
    with torch.cuda.graph(graph):
        total = (given * 2 + 1).sum()
    for value in range(3):
        given.fill_(value)
        others = [torch.full((1 << 20,), 9.0, device="cuda") for _ in range(8)]
        graph.replay()
        assert total.item() == (2 * value + 1) << 20 and all(
            (it == 9).all() for it in others
        )

    torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    assert pool.stats().reserved_bytes > 1 << 30
    torch.cuda.empty_cache()
    assert pool.stats().reserved_bytes < 1 << 29


def cupy() -> None:
    import cupy

    own = dunnage.Pool(0)
    for allocator in (
        dunnage.cupy.allocator(own),
        cupy.cuda.MemoryPool(dunnage.cupy.allocator()).malloc,
    ):
        with cupy.cuda.using_allocator(allocator):
            for mib in (
                600,
                800,
                1000,
            ):  # Each fits, and no cache may keep it from fitting.
                cupy.empty(mib << 20, "u1")
            with check.assertRaises(cupy.cuda.memory.OutOfMemoryError):
                cupy.empty(TOO_MUCH, "u1")
    assert own.stats().allocations == 3
    cupy.cuda.set_allocator(dunnage.cupy.allocator(own))

    # More streams than the adapter keeps, each destroyed before its array.
    arrays = []
    for number in range(100):
        with cupy.cuda.Stream(non_blocking=True):
            arrays.append(cupy.full(1 << 18, number, "i4") + 1)
    cupy.cuda.Device().synchronize()
    assert (
        [int(it.max()) for it in arrays]
        == [int(it.min()) for it in arrays]
        == list(range(1, 101))
    )

    # Another thread frees them all during a capture.
    with cupy.cuda.Stream() as stream:
        given = cupy.full(1 << 18, 1, "i4") + 1
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        result = given + 1 + 1
        (collector := threading.Thread(target=arrays.clear)).start()
        collector.join()
        stream.end_capture().launch()
        assert (result == 4).all()
    assert own.stats().live_buffers == 2


def arrays() -> None:
    import cupy
    import torch

    for dtype in "bool", "uint8", "int32", "float16", "float64", "complex64":
        with pool.empty((3, 5), dtype) as array:
            views = cupy.from_dlpack(array), cupy.asarray(array)
            tensors = torch.from_dlpack(array), torch.as_tensor(array, device="cuda")
            assert {it.data.ptr for it in views} | {
                it.data_ptr() for it in tensors
            } == {array.ptr}
        views[0][...] = cupy.arange(15).reshape(3, 5).astype(dtype)
        assert all(it.tolist() == views[0].tolist() for it in (*views, *tensors))
        assert str(views[1].dtype) == dtype and tensors[0].dtype == getattr(
            torch, dtype
        )
    assert torch.from_dlpack(pool.empty(4, torch.bfloat16)).dtype == torch.bfloat16
    assert cupy.from_dlpack(pool.empty((0, 2))).shape == (0, 2)
    assert pool.stats().live_buffers == 1
    del array, views, tensors
    assert pool.stats().live_buffers == 0


def cuda_core() -> None:
    import cupy
    from cuda.core import Device

    device = Device(0)
    device.set_current()
    device.memory_resource = dunnage.cuda_core.MemoryResource(pool)
    stream = device.create_stream()
    first, second = (device.allocate(1 << 20, stream=stream) for _ in range(2))
    first.fill(7, stream=stream)
    second.copy_from(first, stream=stream)
    stream.sync()
    assert (cupy.from_dlpack(second) == 7).all() and pool.stats().live_bytes == 2 << 20
    with check.assertRaises(MemoryError):
        device.allocate(TOO_MUCH, stream=stream)
    first.close(stream)
    del second
    assert pool.stats().live_bytes == 0


def nccl4py() -> None:
    import nccl.core
    from cuda.core import Device

    Device(0).set_current()
    comm = nccl.core.Communicator.init(1, 0, nccl.core.get_unique_id())
    with pool.attach(comm), pool.empty(1 << 20):
        assert pool.stats().registrations == 1
    assert pool.stats().deregistrations == 1
    comm.destroy()


globals()[sys.argv[1]]()
print(f"{sys.argv[1]}: ok")
