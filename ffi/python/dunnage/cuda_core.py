"""cuda.core's buffers in a pool: `device.memory_resource = dunnage.cuda_core.MemoryResource(pool)`."""

from typing import Any

import cuda.core

from . import _arguments, raw
from ._library import output
from ._pool import Pool

__all__ = ["MemoryResource"]

if tuple(map(int, cuda.core.__version__.split(".")[:2])) < (1, 2):
    raise ImportError(
        f"cuda.core {cuda.core.__version__} would free a buffer on another stream than its own. Update it to 1.2 or later."
    )


def _handle(stream: Any) -> int:
    """Of a stream or a graph builder."""
    return stream.__cuda_stream__()[1]


class MemoryResource(cuda.core.MemoryResource):
    """Allocates and frees in stream order."""

    is_device_accessible = True
    is_host_accessible = False
    is_managed = False

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    @property
    def device_id(self) -> int:
        return self._pool.device

    def allocate(self, size: int, *, stream: Any) -> Any:
        size = _arguments.size("size", size)
        ptr = output(raw.alloc_async, self._pool, size, _handle(stream))
        return cuda.core.Buffer.from_handle(ptr, size, self, stream=stream)

    def deallocate(self, ptr: Any, size: int, *, stream: Any) -> None:
        raw.free_async(int(ptr), _handle(stream))
