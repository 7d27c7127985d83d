"""CuPy's arrays in a pool: `cupy.cuda.set_allocator(dunnage.cupy.allocator(pool))`."""

import ctypes as c
import gc
import threading
from collections.abc import Callable
from typing import Any

import cupy

from ._library import OutOfMemoryError, address_of, error_of, function, native
from ._owner import when_collected
from ._pool import Pool

__all__ = ["allocator"]

_MOST_STREAMS = 64
_ERROR_MEMORY_ALLOCATION = 2

_open = function(
    "cupy_open", c.c_ssize_t, c.c_size_t, c.c_int, c.c_size_t, within=native
)
_close = function("cupy_close", None, c.c_ssize_t, within=native)
_failure = function("cupy_failure", c.c_int32, within=native)


class _Shortage(
    OutOfMemoryError,
    cupy.cuda.memory.OutOfMemoryError,
    cupy.cuda.runtime.CUDARuntimeError,
):
    """Programs catch CuPy's OutOfMemoryError, and a MemoryPool on top empties its cache on this CUDARuntimeError."""

    status = _ERROR_MEMORY_ALLOCATION

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), self.args


class _Source:
    """One thread's allocations on one stream, which it keeps alive so that their frees can use it."""

    def __init__(self, pool: Pool | None, stream: Any) -> None:
        self._stream = stream
        parameter = _open(*((pool.handle, pool.device) if pool else (0, 0)), stream.ptr)
        self.malloc = cupy.cuda.CFunctionAllocator(
            parameter,
            address_of(native, "cupy_alloc"),
            address_of(native, "cupy_free"),
            None,
        ).malloc
        when_collected(self, _close, parameter)


class _Sources(threading.local):
    """This thread's latest sources, by their streams' handles. Arrays of older ones are freed without their stream."""

    def __init__(self) -> None:
        self.by_stream: dict[int, _Source] = {}

    def add(self, pool: Pool | None, stream: Any) -> _Source:
        source = _Source(pool, stream)
        # Nothing keeps an ExternalStream alive, so its source ends with this one allocation.
        if not isinstance(stream, cupy.cuda.ExternalStream):
            self.by_stream[stream.ptr] = source
            if len(self.by_stream) > _MOST_STREAMS:
                del self.by_stream[next(iter(self.by_stream))]
        return source


def _retry(source: _Source, size: int) -> Any:
    """As CuPy's own pool does, it first collects the arrays that only garbage refers to."""
    gc.collect()
    memory = source.malloc(size)
    if memory.ptr:
        return memory
    if _failure() < 0:
        raise ValueError(
            "CuPy's current device is not the pool's. Make that device current, or give the allocator no pool, "
            "so that each device's default pool serves."
        )
    error = error_of(_failure())
    raise _Shortage(str(error)) if isinstance(error, OutOfMemoryError) else error


def allocator(pool: Pool | None = None) -> Callable[[int], Any]:
    """An allocator on `pool`, or on the current device's default pool.

    An array is allocated and freed in the order of the stream that was current when it was made, as in CuPy's own pool.
    """
    sources, current_stream = _Sources(), cupy.cuda.get_current_stream

    def malloc(size: int) -> Any:
        stream = current_stream()
        source = sources.by_stream.get(stream.ptr) or sources.add(pool, stream)
        memory = source.malloc(size)
        return memory if memory.ptr or not size else _retry(source, size)

    return malloc
