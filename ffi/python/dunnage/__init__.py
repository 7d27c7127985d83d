"""Pooled GPU memory that stays registered with NCCL, as arrays and as the allocator of CuPy, PyTorch or cuda.core.

    pool = dunnage.Pool(0, limit="40G")
    with pool.attach(comm):
        x = cupy.from_dlpack(pool.empty((n, n), "complex64"))

Importing it loads libdunnage, which C code in the same process then shares. `dunnage.raw` has the whole C API.
`dunnage.cupy`, `dunnage.torch` and `dunnage.cuda_core` import their framework when they are first used.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import raw
from ._array import Array
from ._group import Group, Heap
from ._library import Error, OutOfMemoryError
from ._pool import Attachment, Pool
from ._report import report, snapshot

__all__ = [
    "Array",
    "Attachment",
    "Error",
    "Group",
    "Heap",
    "OutOfMemoryError",
    "Pool",
    "raw",
    "report",
    "snapshot",
]

if TYPE_CHECKING:
    from . import cuda_core as cuda_core
    from . import cupy as cupy
    from . import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        if name in ("cuda_core", "cupy", "torch"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module 'dunnage' has no attribute {name!r}")
