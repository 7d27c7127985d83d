"""All of CuPy's arrays in a pool."""

import cupy
import dunnage
import numpy


def main() -> None:
    pool = dunnage.Pool(0, limit="2G")
    cupy.cuda.set_allocator(dunnage.cupy.allocator(pool))

    host = numpy.arange(1 << 20, dtype=numpy.int64)
    result = cupy.asarray(host) ** 2 + 1
    assert numpy.array_equal(result.get(), host**2 + 1)
    assert pool.stats().live_bytes == result.nbytes
    print(
        f"CuPy computed {result.size} numbers with {pool.stats().allocations} allocations from the pool"
    )


if __name__ == "__main__":
    main()
