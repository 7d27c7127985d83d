"""PyTorch's tensors in the default pools: some of them with `mem_pool`, or all with `install`."""

import ctypes
import functools
from typing import Any

import torch

from ._library import address_of, library, loaded, native

__all__ = ["install", "mem_pool"]

_STRING = "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE"
# What throwing torch.OutOfMemoryError takes, in the order of `Symbols` in ffi/python/native/src/c10.rs.
_SYMBOLS = [
    "__cxa_allocate_exception",
    "__cxa_throw",
    f"_Z{_STRING}C1EPKcRKS3_",
    f"_Z{_STRING}D1Ev",
    f"_ZN3c105ErrorC1E{_STRING}ESt10shared_ptrIKNS_9LazyValueIS6_EEEPKv",
    "_ZTIN3c105ErrorE",
    "_ZTVN3c105ErrorE",
    "_ZTIN3c1016OutOfMemoryErrorE",
    "_ZTVN3c1016OutOfMemoryErrorE",
]


def _allocator(within: ctypes.CDLL, alloc: str, free: str) -> Any:
    """PyTorch keeps only a bare pointer to a MemPool's allocator, and frees through it until the process ends."""
    allocator = torch._C._cuda_customAllocator(
        address_of(within, alloc), address_of(within, free)
    )
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(allocator))
    return allocator


@functools.cache
def _segment_allocator() -> Any:
    return _allocator(library, "dunnage_torch_alloc", "dunnage_torch_free")


def mem_pool(**options: bool) -> Any:
    """A `torch.cuda.MemPool`, with its options, whose segments come from `Pool.default`."""
    return torch.cuda.MemPool(_segment_allocator(), **options)


@functools.cache
def install() -> None:
    """Makes `Pool.default` PyTorch's whole allocator. Call it before PyTorch first uses a GPU."""
    c10 = loaded("libc10_cuda.so")
    if c10 is None or not all(hasattr(c10, name) for name in _SYMBOLS):
        raise RuntimeError(
            f"PyTorch {torch.__version__} has no CUDA, or lacks the exceptions that its whole allocator must throw. "
            "Use dunnage.torch.mem_pool, or start the program with `dunnage run --zero-copy`."
        )
    if torch.cuda.is_initialized():
        raise RuntimeError(
            "PyTorch has already started its own allocator. Call this before it first uses a GPU."
        )
    native.torch_set_symbols(
        (ctypes.c_void_p * len(_SYMBOLS))(*(address_of(c10, name) for name in _SYMBOLS))
    )
    allocator = _allocator(native, "torch_alloc", "torch_free")
    allocator.set_record_stream_fn(address_of(native, "torch_record_stream"))
    allocator.set_reset_fn(address_of(native, "torch_empty_cache"))
    torch._C._cuda_changeCurrentAllocator(allocator)
