"""The stand-in driver and NCCL, and what the tests share."""

import ctypes as c
import gc
import sys
import unittest

import dunnage

MIB = 1 << 20
cuda, nccl = c.CDLL("libcuda.so.1"), c.CDLL("libnccl.so.2")
cuda.dunnage_sim_count.restype = c.c_int64


def call(name, *arguments):
    library = nccl if name.startswith("nccl") else cuda
    assert (
        library[name](
            *(c.c_void_p(it) if isinstance(it, int) else it for it in arguments)
        )
        == 0
    ), name


def make(name, *arguments):
    call(name, c.byref(made := c.c_void_p()), *arguments)
    return made.value


def count(name):
    return cuda.dunnage_sim_count(name.encode())


def stream(non_blocking=True):
    return make("cuStreamCreate", int(non_blocking))


def end_capture(on):
    call("cuStreamEndCapture", on, c.byref(graph := c.c_void_p()))
    return graph


def fill(ptr, value, on=0):
    call("cuMemsetD8Async", ptr, value, 8, on)


def read(ptr):
    dunnage.raw.copy(c.byref(value := c.c_uint8()), ptr, 1)
    return value.value


class UniqueId(c.Structure):
    _fields_ = [("bytes", c.c_ubyte * 128)]


class Communicator:
    """Like CuPy's."""

    def __init__(self, world=None):
        call("ncclGetUniqueId", c.byref(identity := UniqueId()))
        if world:
            world.Bcast(identity.bytes)
        self.comm = make(
            "ncclCommInitRank",
            world.size if world else 1,
            identity,
            world.rank if world else 0,
        )

    def destroy(self):
        if self.comm:
            call("ncclCommDestroy", self.comm)
        self.comm = 0

    __del__ = destroy


class Case(unittest.TestCase):
    """Fails on the simulator's breaches, and on errors in finalizers, which Python only prints."""

    def setUp(self):
        self.ignored = []
        sys.unraisablehook = lambda it: self.ignored.append(repr(it.exc_value))

    def tearDown(self):
        gc.collect()
        cuda.dunnage_sim_take_breaches(
            breaches := c.create_string_buffer(4096), len(breaches)
        )
        self.assertEqual((breaches.value, self.ignored), (b"", []))


call("cuInit", 0)
call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", 0))
