"""As much of PyTorch as its adapter uses, on the stand-in driver. tests/checks/gpu/adapters.py has the real one."""

import ctypes as c
from types import SimpleNamespace

__version__ = "0"
_c10 = c.CDLL("libc10_cuda.so")
_c10.allocate.restype = c.c_char_p
_c10.allocate.argtypes = c.c_void_p, c.c_size_t, c.c_int, c.c_void_p, c.c_void_p


class Allocator:
    def __init__(self, alloc, free):
        self._alloc = alloc
        self.free = c.CFUNCTYPE(None, c.c_void_p, c.c_size_t, c.c_int, c.c_void_p)(free)

    def alloc(self, size, device, stream):
        ptr = c.c_size_t()
        if caught := _c10.allocate(self._alloc, size, device, stream, c.byref(ptr)):
            raise RuntimeError(caught.decode())
        return ptr.value

    def set_record_stream_fn(self, address):
        self.record_stream = c.CFUNCTYPE(None, c.c_void_p, c.c_void_p)(address)

    def set_reset_fn(self, address):
        self.empty_cache = c.CFUNCTYPE(None)(address)


installed = []
_C = SimpleNamespace(
    _cuda_customAllocator=Allocator, _cuda_changeCurrentAllocator=installed.append
)
cuda = SimpleNamespace(
    is_initialized=lambda: False, MemPool=lambda allocator: allocator
)
