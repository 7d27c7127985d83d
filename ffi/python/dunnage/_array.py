"""Arrays that any framework can view without a copy."""

import ctypes as c
from collections.abc import Callable
from typing import Any

from . import _arguments, raw
from ._layout import Layout
from ._library import function, native, output
from ._owner import Closing, Handle, when_collected

_DLPACK_CUDA = 2


class _Tensor(c.Structure):
    """DLTensor."""

    _fields_ = [
        ("data", c.c_void_p),
        ("device", c.c_int32 * 2),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    ]


_capsule = function(
    "dlpack_capsule",
    c.py_object,
    c.POINTER(_Tensor),
    c.py_object,
    c.c_bool,
    within=native,
)


def set_aside(ptr: int) -> None:
    """Frees a buffer after all work so far. It leaves captures valid, as the collector runs on any thread at any time."""
    raw.cupy_free(None, ptr, 0)


class Buffer:
    """Memory that is freed when no array or view refers to it. `free` is a method of its owner, which so stays alive."""

    def __init__(
        self,
        ptr: int,
        device: int,
        free: Callable[[int], None],
        heap: Handle | None = None,
    ) -> None:
        self.ptr, self.device, self.heap = ptr, device, heap
        when_collected(self, free, ptr)


class Array(Closing):
    """Contiguous GPU memory with a shape, from `Pool.empty` or `Heap.empty`.

    Compute on it through `cupy.from_dlpack`, `torch.from_dlpack` or the CUDA array interface. Its memory is freed once
    it and all such views are gone, and is reused only after all GPU work that was queued until then.
    """

    def __init__(self, buffer: Buffer, layout: Layout, ptr: int) -> None:
        self._buffer: Buffer | None = buffer
        self._lent: Buffer | None = None
        self._layout, self._ptr = layout, ptr
        self.shape = layout.shape
        self.dtype = layout.element.name
        self.nbytes = layout.nbytes
        self.device = buffer.device

    def _open_buffer(self) -> Buffer:
        if self._buffer is None:
            raise ValueError(
                "this array is closed. Make views before closing it; they stay valid."
            )
        return self._buffer

    @property
    def ptr(self) -> int:
        """Its GPU address, or zero if it is empty."""
        self._open_buffer()
        return self._ptr

    def peer(self, rank: int) -> "Array":
        """This array of a heap as it is on `rank`. Ordering accesses between ranks is up to you."""
        buffer = self._open_buffer()
        if buffer.heap is None:
            raise ValueError(
                "only a heap's arrays have peers. Allocate it with Heap.empty."
            )
        rank = _arguments.ordinal("rank", rank)
        return Array(
            buffer,
            self._layout,
            buffer.ptr and output(raw.heap_peer, buffer.heap, buffer.ptr, rank),
        )

    def close(self) -> None:
        """Lets go of the memory. Views keep it for as long as they live."""
        self._buffer = None

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        typestr = self._layout.element.typestr
        if typestr is None:
            raise AttributeError(
                f"the CUDA array interface has no {self.dtype}. Use DLPack."
            )
        # Its consumers hold this object and not the memory, so from now on that outlasts `close`.
        self._lent = self._open_buffer()
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": typestr,
            "data": (self._ptr, False),
            "strides": None,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """An array queues no work of its own, so `stream` has nothing to wait for."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(
                "a dunnage array is only viewed in place. Make a view on its device, and copy that."
            )
        element, extents = self._layout.element, c.c_int64 * len(self.shape)
        tensor = _Tensor(
            data=self._ptr,
            device=self.__dlpack_device__(),
            ndim=len(self.shape),
            code=element.dlpack_code,
            bits=8 * element.itemsize,
            lanes=1,
            shape=extents(*self.shape),
            strides=extents(*self._layout.strides),
        )
        is_versioned = max_version is not None and max_version[0] >= 1
        return _capsule(tensor, (tensor, self._open_buffer()), is_versioned)

    def __repr__(self) -> str:
        where = (
            f"at {self._ptr:#x} on device {self.device}" if self._buffer else "closed"
        )
        return f"<dunnage.Array {self.shape} {self.dtype} {where}>"
