"""Arrays, and the two protocols by which frameworks view them."""

import ctypes as c
import struct
import threading

import dunnage
import numpy
from driver import MIB, Case, call, fill, read, stream

api = c.pythonapi
api.PyCapsule_GetPointer.restype = c.c_void_p


def consume(capsule, name):
    """Takes a capsule's tensor as dlpack.h lays it out, and gives its fields and a function that ends it."""
    managed = api.PyCapsule_GetPointer(c.py_object(capsule), name)
    api.PyCapsule_SetName(c.py_object(capsule), b"used")
    tensor, deleter = (
        (managed + 32, managed + 16)
        if b"versioned" in name
        else (managed, managed + 56)
    )
    *fields, shape, strides, offset = struct.unpack(
        "PiiiBBHPPQ", c.string_at(tensor, 48)
    )
    lists = [(c.c_int64 * fields[3]).from_address(it)[:] for it in (shape, strides)]
    end = c.CFUNCTYPE(None, c.c_void_p)(c.c_void_p.from_address(deleter).value)
    return [*fields, *lists, offset], lambda: end(managed)


class Arrays(Case):
    def setUp(self):
        super().setUp()
        self.pool = dunnage.Pool(0)

    def live(self):
        return self.pool.stats().live_buffers

    def test_types_and_shapes_agree_with_numpy(self):
        for dtype in (
            "complex64",
            "u1",
            "<f4",
            float,
            int,
            bool,
            complex,
            numpy.float16,
            numpy.bool_,
            numpy.dtype("i2"),
        ):
            for shape in 5, numpy.int64(3), (), [2, 3], (0, 4), numpy.array([2, 2]):
                ours, theirs = self.pool.empty(shape, dtype), numpy.empty(shape, dtype)
                self.assertEqual(
                    (ours.dtype, ours.nbytes), (theirs.dtype.name, theirs.nbytes)
                )
                interface = ours.__cuda_array_interface__
                self.assertEqual(interface["data"], (ours.ptr, False))
                for key in "shape", "typestr", "strides":
                    self.assertEqual(interface[key], theirs.__array_interface__[key])

    def test_bad_types_and_shapes_are_refused(self):
        for dtype in ">f4", numpy.dtype(">i8"), object, "float128":
            with self.assertRaisesRegex(TypeError, "dtype is"):
                self.pool.empty(1, dtype)
        for shape in -1, (-2, -2), (2**32, 2**32), 2.5:
            with self.assertRaisesRegex((ValueError, TypeError), "shape is"):
                self.pool.empty(shape)
        self.assertFalse(
            hasattr(self.pool.empty(1, "bfloat16"), "__cuda_array_interface__")
        )

    def test_a_dlpack_view_keeps_the_memory_until_any_thread_ends_it(self):
        for name, version in (b"dltensor", None), (b"dltensor_versioned", (1, 1)):
            with self.pool.empty((2, 3, 4), "complex64") as array:
                fields, end = consume(
                    array.__dlpack__(stream=1, max_version=version), name
                )
                self.assertEqual(
                    fields, [array.ptr, 2, 0, 3, 5, 64, 1, [2, 3, 4], [12, 4, 1], 0]
                )
            with self.assertRaisesRegex(ValueError, "closed"):
                array.__dlpack__()
            self.assertEqual(self.live(), 1)
            (thread := threading.Thread(target=end)).start()
            thread.join()
            self.assertEqual(self.live(), 0)

    def test_an_unused_capsule_frees_while_an_exception_passes(self):
        with self.assertRaises(ZeroDivisionError):
            print(self.pool.empty(1).__dlpack__(), 1 / 0)
        self.assertEqual(self.live(), 0)

    def test_a_copy_or_another_device_is_refused(self):
        for options in {"copy": True}, {"dl_device": (1, 0)}:
            with self.assertRaises(BufferError):
                self.pool.empty(1).__dlpack__(**options)

    def test_a_view_by_the_array_interface_outlasts_close(self):
        with self.pool.empty(1) as array:
            array.__cuda_array_interface__
        self.assertEqual(self.live(), 1)
        del array
        self.assertEqual(self.live(), 0)

    def test_memory_is_not_reused_under_queued_work(self):
        slow, result = stream(), self.pool.empty(8, "u1")
        with self.pool.empty(MIB, "u1") as source:
            fill(source.ptr, 1, slow)
            call("cuStreamSynchronize", slow)
            call("cuMemcpyAsync", result.ptr, source.ptr, 8, slow)
        for other in [self.pool.empty(MIB, "u1") for _ in range(8)]:
            fill(other.ptr, 2)
            self.assertEqual(read(other.ptr), 2)
        call("cuStreamSynchronize", slow)
        self.assertEqual(read(result.ptr), 1)
