"""Ranks that allocate together, and their symmetric heap."""

import contextlib
import ctypes as c
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from . import _arguments, raw
from ._arguments import Size
from ._array import Array, Buffer, set_aside
from ._layout import Layout, Shape
from ._library import Error, output
from ._nccl import Registrar
from ._owner import Handle, when_collected
from ._pool import Pool


def _all_gather_over(comm: Any) -> object:
    """A dunnage_all_gather for an mpi4py communicator."""

    def all_gather(_user: int, mine: int, everyones: int, size: int) -> int:
        try:
            comm.Allgather(
                (c.c_ubyte * size).from_address(mine),
                (c.c_ubyte * (size * comm.Get_size())).from_address(everyones),
            )
        except BaseException:
            traceback.print_exc()
            return 1
        return 0

    return c.CFUNCTYPE(c.c_int, c.c_void_p, c.c_void_p, c.c_void_p, c.c_size_t)(
        all_gather
    )


class Group(Handle):
    """Collective. The ranks of an mpi4py communicator, or of any that `Pool.attach` takes, each with its own pool.

    All ranks make the collective calls in the same order. A failure on one of them raises an error on all, except
    that a bad argument to a trim raises only there, and makes that trim keep everything.
    """

    def __init__(self, comm: Any, pool: Pool) -> None:
        self._pool = pool
        self._transport: object
        if hasattr(comm, "Allgather"):
            self._transport = _all_gather_over(comm)
            self.handle = output(
                raw.group_create,
                pool,
                comm.Get_rank(),
                comm.Get_size(),
                self._transport,
                None,
            )
        else:
            self._transport = Registrar(comm, pool.device)
            self.handle = output(raw.group_nccl, pool, self._transport)
        self._finalizer = when_collected(self, raw.group_destroy, self.handle)
        raw.group_get_info(self, info := raw.group_info())
        self.rank, self.size = info.rank, info.size

    def heap(
        self, *, windows: Iterable[object] = (), label: str | None = None
    ) -> "Heap":
        """Collective. A heap whose memory is a window of each NCCL communicator in `windows`.

        Each rank lists its own part of a split, such as its row, or None if it has none.
        """
        return Heap(self, windows, label)

    def close(self) -> None:
        """Ends it on this rank. Its heaps go on working."""
        self._finalizer()
        self._transport = None


def _destroy(
    heap: int, windows: list[Registrar | None], *_kept_until_now: object
) -> None:
    for registrar in filter(None, windows):
        registrar.abandon_if_gone()
    raw.heap_destroy(heap)


class Heap(Handle):
    """From `Group.heap`. Memory in which each array lies at the same offset on all ranks, as NCCL's windows need."""

    def __init__(
        self, group: Group, windows: Iterable[object], label: str | None
    ) -> None:
        self._device = group._pool.device
        self._windows: list[Registrar | None] = []
        self.handle = output(
            raw.heap_create, group, raw.heap_options(label=_arguments.text(label))
        )
        self._finalizer = when_collected(
            self, _destroy, self.handle, self._windows, group._transport, group._pool
        )
        for comm in windows:
            registrar, failure = None, ""
            try:
                registrar = None if comm is None else Registrar(comm, self._device)
            except Exception as error:
                failure = str(error)
            raw.group_agree(group, bool(failure), failure.encode())
            raw.heap_add_window(self, registrar)
            self._windows.append(registrar)

    def empty(self, shape: Shape, dtype: object = "float64") -> Array:
        """Collective. An array with unspecified contents. Each rank drops its own when it likes."""
        with self._in_step(functools.partial(output, raw.heap_alloc)):
            layout = Layout(shape, dtype)
        ptr = output(raw.heap_alloc, self, layout.nbytes)
        return Array(Buffer(ptr, self._device, self._free, self), layout, ptr)

    def _free(self, ptr: int) -> None:
        set_aside(ptr)

    @contextlib.contextmanager
    def _in_step(self, call: Callable[..., object]) -> Iterator[None]:
        """If this rank's arguments are bad, it still meets the others in `call`, with a size that none can have."""
        try:
            yield
        except (TypeError, ValueError):
            with contextlib.suppress(Error):
                call(self, _arguments.SIZE_MAX)
            raise

    def window(self, array: Array, comm: object) -> tuple[int, int]:
        """The ncclWindow_t of `comm` that holds an array, and the offset in it, as ncclPutSignal takes them."""
        registrar = next((it for it in self._windows if it and it.comm == comm), None)
        if registrar is None:
            raise ValueError(
                "the heap has no window on this communicator. List it in `windows`."
            )
        raw.heap_window(
            self, array.ptr, registrar, window := c.c_void_p(), offset := c.c_size_t()
        )
        return window.value or 0, offset.value

    def reserve(self, size: Size) -> None:
        """Collective. Makes sure that this much is free in one piece."""
        with self._in_step(raw.heap_reserve):
            count = _arguments.size("size", size)
        raw.heap_reserve(self, count)

    def trim(self, keep: Size = 0) -> None:
        """Collective. Gives back the memory that all ranks have freed."""
        with self._in_step(raw.heap_trim):
            count = _arguments.size("keep", keep)
        raw.heap_trim(self, count)

    def stats(self) -> raw.heap_stats:
        """What it holds on this rank."""
        raw.heap_get_stats(self, stats := raw.heap_stats())
        return stats

    def close(self) -> None:
        """Collective. Removes the windows, which must come before their communicators' end. Arrays stay valid."""
        while self._finalizer.alive and self._windows:
            if registrar := self._windows[-1]:
                registrar.abandon_if_gone()
            raw.heap_remove_window(self, registrar)
            self._windows.pop()
            if registrar:
                registrar.close()
        self._finalizer()

    def __exit__(self, *failure: object) -> None:
        """After an exception the other ranks may never get here, so the heap stays until it is collected."""
        if failure[0] is None:
            self.close()
