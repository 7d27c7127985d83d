"""As much of CuPy as its adapter uses, on the stand-in driver. tests/checks/gpu/adapters.py has the real one."""

import ctypes as c
import threading
from types import SimpleNamespace

import driver

_current = threading.local()


class ExternalStream:
    def __init__(self, ptr):
        self.ptr = ptr

    def __enter__(self):
        _current.stream = self
        return self

    def __exit__(self, *_):
        del _current.stream


class Stream:
    __enter__, __exit__ = ExternalStream.__enter__, ExternalStream.__exit__

    def __init__(self):
        self.ptr = driver.stream(non_blocking=False)

    def __del__(self):
        driver.call("cuStreamDestroy_v2", self.ptr)


class CFunctionAllocator:
    """Like CuPy's, it takes a signed parameter, does not look for NULL, and its memory does not keep it alive."""

    def __init__(self, parameter, alloc, free, _owner):
        assert -(2**63) <= parameter < 2**63
        self.parameter = parameter
        self.alloc = c.PYFUNCTYPE(c.c_size_t, c.c_void_p, c.c_size_t, c.c_int)(alloc)
        self.free = c.PYFUNCTYPE(None, c.c_void_p, c.c_void_p, c.c_int)(free)

    def malloc(self, size):
        return Memory(
            self.parameter, self.free, size and self.alloc(self.parameter, size, 0)
        )


class Memory:
    def __init__(self, parameter, free, ptr):
        self.parameter, self.free, self.ptr = parameter, free, ptr

    def __del__(self):
        if self.ptr:
            self.free(self.parameter, self.ptr, 0)


cuda = SimpleNamespace(
    CFunctionAllocator=CFunctionAllocator,
    ExternalStream=ExternalStream,
    Stream=Stream,
    get_current_stream=lambda: getattr(_current, "stream", SimpleNamespace(ptr=0)),
    memory=SimpleNamespace(
        OutOfMemoryError=type("OutOfMemoryError", (MemoryError,), {})
    ),
    runtime=SimpleNamespace(
        CUDARuntimeError=type("CUDARuntimeError", (RuntimeError,), {})
    ),
)
