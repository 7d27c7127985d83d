"""CuPy arrays in dunnage's default pool."""

import cupy
import libdunnage
import numpy

functions = cupy.cuda.CFunctionAllocator(
    0,
    libdunnage.address_of("cupy_alloc"),
    libdunnage.address_of("cupy_free"),
    libdunnage.library,
)


def malloc(size: int) -> cupy.cuda.MemoryPointer:
    """CFunctionAllocator does not look for NULL."""
    memory = functions.malloc(size)
    if size > 0 and memory.ptr == 0:
        raise cupy.cuda.memory.OutOfMemoryError(size, 0)
    return memory


def main() -> None:
    # dunnage_cupy_free waits for the device as cudaFree does, so CuPy's own pool goes on top, as it does by default.
    cupy.cuda.set_allocator(cupy.cuda.MemoryPool(malloc).malloc)
    host = numpy.arange(1 << 20, dtype=numpy.int64)
    result = cupy.asarray(host) ** 2 + 1
    assert numpy.array_equal(result.get(), host**2 + 1)
    region = libdunnage.region_at(result.data.ptr)
    assert region["pool"] is not None
    print(
        f"CuPy computed {result.size} numbers in dunnage's {region['info']['kind']} memory"
    )


if __name__ == "__main__":
    main()
