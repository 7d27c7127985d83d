"""A CuPy stencil with ten temporaries in each step, on CuPy's own pool and on dunnage's. They take turns."""

import statistics
import time
from typing import Any

import cupy
import dunnage

ROUNDS = 15


def run(n: int, steps: int) -> tuple[float, Any]:
    """Microseconds for a step, and the final field."""
    u = cupy.sin(cupy.arange(n * n, dtype="float32")).reshape(n, n)
    cupy.cuda.Device().synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        middle = u[1:-1, 1:-1]
        laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * middle
        u[1:-1, 1:-1] = middle + 0.1 * laplacian - 0.01 * middle * middle
    cupy.cuda.Device().synchronize()
    return (time.perf_counter() - start) / steps * 1e6, u


def main() -> None:
    allocators = {
        "CuPy": cupy.cuda.MemoryPool().malloc,
        "dunnage": dunnage.cupy.allocator(dunnage.Pool(0)),
        "dunnage with a limit": dunnage.cupy.allocator(dunnage.Pool(0, limit="8G")),
        "MemoryPool on dunnage": cupy.cuda.MemoryPool(dunnage.cupy.allocator()).malloc,
    }
    for n, steps in (256, 200), (2048, 150), (8192, 10):
        times: dict[str, list[float]] = {name: [] for name in allocators}
        _, expected = run(n, steps)
        for _ in range(1 + ROUNDS):
            for name, allocator in allocators.items():
                with cupy.cuda.using_allocator(allocator):
                    took, field = run(n, steps)
                assert cupy.array_equal(field, expected)
                times[name].append(took)
        medians = {
            name: statistics.median(samples[1:]) for name, samples in times.items()
        }
        print(
            f"{n} x {n}:",
            "; ".join(
                f"{name} {it:.1f} µs ({it / medians['CuPy']:.3f})"
                for name, it in medians.items()
            ),
        )


if __name__ == "__main__":
    main()
