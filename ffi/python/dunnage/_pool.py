"""Pools, and their attachments to communicators."""

from . import _arguments, raw
from ._arguments import Size
from ._array import Array, Buffer, set_aside
from ._layout import Layout, Shape
from ._library import Error, output
from ._nccl import Registrar
from ._owner import Closing, Handle, when_collected

_BACKINGS = {
    "vmm": raw.BACKING_VMM,
    "mem_alloc": raw.BACKING_MEM_ALLOC,
    "host_numa": raw.BACKING_HOST_NUMA,
}
_HANDLES = {
    "auto": raw.HANDLES_AUTO,
    "fabric": raw.HANDLES_FABRIC,
    "fd": raw.HANDLES_FD,
}
_SWITCH = {None: raw.DEFAULT, True: raw.ON, False: raw.OFF}

# The handle of each open attachment's pool. It is kept here, because the caller need not keep the attachment.
_attached: "dict[Attachment, int]" = {}


class Attachment(Closing):
    """From `Pool.attach`. It lasts until it or its pool is closed, which must come before the communicator's end."""

    def __init__(self, pool: "Pool", comm: object) -> None:
        self._pool, self._registrar = pool, Registrar(comm, pool.device)
        try:
            raw.pool_attach(pool, self._registrar)
        except Error:
            self._registrar.close()
            raise
        _attached[self] = pool.handle

    def close(self) -> None:
        """Blocking. Deregisters the pool's memory, unless others still use dunnage with that communicator."""
        self._registrar.close()
        _attached.pop(self, None)


def _give_up(handle: int) -> None:
    try:
        raw.pool_give_up(handle)
    except Error as error:
        if error.status != raw.ERROR_CLOSED:
            raise


class Pool(Handle):
    """GPU memory that is registered before it is handed out. It takes none until it is used.

    An option that is None takes its value from the DUNNAGE_* settings, or else its documented default.
    """

    def __init__(
        self,
        device: int,
        *,
        limit: Size | None = None,
        max_idle: Size | None = None,
        chunk_bytes: Size | None = None,
        backing: str | None = None,
        handles: str | None = None,
        peer_access: bool | None = None,
        name: str | None = None,
    ) -> None:
        # In C, zero means the default, and a `max_idle` of 1 keeps nothing.
        options = raw.pool_options(
            limit=0 if limit is None else _arguments.size("limit", limit, least=1),
            max_idle=0
            if max_idle is None
            else _arguments.size("max_idle", max_idle) or 1,
            chunk_bytes=0
            if chunk_bytes is None
            else _arguments.size("chunk_bytes", chunk_bytes, least=1),
            backing=_arguments.choice("backing", backing, _BACKINGS),
            handles=_arguments.choice("handles", handles, _HANDLES),
            peer_access=_SWITCH[peer_access],
            name=_arguments.text(name),
        )
        self.device = _arguments.ordinal("device", device)
        self.handle = output(raw.pool_create, self.device, options)
        when_collected(self, _give_up, self.handle)

    @classmethod
    def default(cls, device: int) -> "Pool":
        """The device's default pool, which C code and the PyTorch adapters share. The settings shape it."""
        pool = cls.__new__(cls)
        pool.device = _arguments.ordinal("device", device)
        pool.handle = output(raw.default_pool, pool.device)
        return pool

    def empty(
        self, shape: Shape, dtype: object = "float64", *, label: str | None = None
    ) -> Array:
        """An array with unspecified contents, ready for any stream. Reports show its label."""
        layout, options = (
            Layout(shape, dtype),
            raw.alloc_options(label=_arguments.text(label)),
        )
        ptr = output(raw.alloc_with, self, layout.nbytes, options)
        return Array(Buffer(ptr, self.device, self._free), layout, ptr)

    def _free(self, ptr: int) -> None:
        set_aside(ptr)

    def attach(self, comm: object) -> Attachment:
        """Registers all the pool's memory, present and future, with an NCCL communicator. All its ranks must do so.

        `comm` is a PyTorch process group, a communicator of CuPy or nccl4py, or the address of an ncclComm_t.
        """
        return Attachment(self, comm)

    def reserve(self, size: Size) -> None:
        """Makes sure that this much is free and registered in one piece."""
        raw.pool_reserve(self, _arguments.size("size", size))

    def trim(self, keep: Size = 0) -> None:
        """Blocking. Gives idle memory back to the driver."""
        raw.pool_trim(self, _arguments.size("keep", keep))

    def stats(self) -> raw.pool_stats:
        """What it holds and has done, such as `live_bytes`, `reserved_bytes` and `registrations`."""
        raw.pool_get_stats(self, stats := raw.pool_stats())
        return stats

    def close(self) -> None:
        """Blocking. Ends its attachments and gives back idle memory. Arrays stay valid, and the rest goes with them."""
        for attachment, handle in list(_attached.items()):
            if handle == self.handle:
                attachment.close()
        _give_up(self.handle)
