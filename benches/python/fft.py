"""The FFT of examples/python/cupy_fft.py on CuPy's own pool and on an attached pool, with two threads as ranks."""

import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import cupy
import dunnage
from cupy.cuda import nccl

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples/python"))
from cupy_fft import error, fft2, problem  # noqa: E402

RANKS, SIZES, ROUNDS, STEPS = 2, (2048, 8192, 16384), 7, 4
meet = threading.Barrier(RANKS, timeout=60).wait
# A communicator that moves nothing, for the first turn. Loading a kernel can wait for all of a GPU's work, which would
# never end while another rank's exchange waits on the same GPU.
SILENT = SimpleNamespace(size=lambda: RANKS, send=lambda *_: None, recv=lambda *_: None)


def rank_main(rank: int, identity: bytes) -> None:
    device = rank % cupy.cuda.runtime.getDeviceCount()
    cupy.cuda.Device(device).use()
    comm, pool = nccl.NcclCommunicator(RANKS, identity, rank), dunnage.Pool(device)
    allocators = {
        "CuPy": cupy.cuda.MemoryPool().malloc,
        "dunnage": dunnage.cupy.allocator(pool),
    }
    with cupy.cuda.Stream(non_blocking=True) as stream, pool.attach(comm):
        for n in SIZES:
            rows, expected = problem(n, rank, RANKS)
            times: dict[str, list[float]] = {name: [] for name in allocators}
            for turn in range(2 + ROUNDS):
                for name, allocator in allocators.items():
                    with cupy.cuda.using_allocator(allocator):
                        stream.synchronize()
                        meet()
                        start = time.perf_counter()
                        for _ in range(STEPS):
                            result = fft2(rows, comm if turn else SILENT)
                        stream.synchronize()
                        meet()
                        times[name].append((time.perf_counter() - start) / STEPS * 1e3)
                    assert not turn or error(result, expected) < 1e-5
            theirs, ours = (
                statistics.median(samples[2:]) for samples in times.values()
            )
            if rank == 0:
                print(
                    f"{n} x {n}: CuPy {theirs:.2f} ms; dunnage {ours:.2f} ms, {theirs / ours:.2f} times as fast"
                )
        meet()


if __name__ == "__main__":
    with ThreadPoolExecutor(RANKS) as threads:
        list(threads.map(rank_main, range(RANKS), [nccl.get_unique_id()] * RANKS))
