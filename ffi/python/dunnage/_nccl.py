"""The NCCL registrar of a framework's communicator."""

import ctypes
import sys
from typing import Any

from . import raw
from ._library import address_of, loaded, output
from ._owner import Handle, when_collected


def _is_torch(comm: Any) -> bool:
    return hasattr(comm, "_get_backend")


def _address(comm: Any, device: int) -> int:
    """The ncclComm_t, or zero if it has not been made yet or is gone."""
    if _is_torch(comm):
        torch = sys.modules["torch"]
        with torch.cuda.device(device):
            backend = comm._get_backend(torch.device("cuda", device))
            try:
                address = backend._comm_ptr() if hasattr(backend, "_comm_ptr") else None
            except RuntimeError:  # It was destroyed or aborted.
                address = 0
    else:
        address = getattr(comm, "comm", getattr(comm, "ptr", comm))
    if not isinstance(address, int) or isinstance(address, bool):
        raise TypeError(
            f"{comm!r} is not an NCCL communicator. Give a PyTorch process group with the nccl backend, such as "
            "torch.distributed.group.WORLD, a communicator of CuPy or nccl4py, or the address of an ncclComm_t."
        )
    return address


def _options(comm: object) -> raw.nccl_options:
    """A process may hold several copies of NCCL, so each function is found as the framework's own call finds it."""
    everywhere, home = (
        ctypes.CDLL(None),
        loaded("libtorch_cuda.so" if _is_torch(comm) else "libnccl.so.2"),
    )
    if _is_torch(comm) and not hasattr(home, "ncclGetVersion"):
        raise RuntimeError(
            "this PyTorch hides NCCL inside itself. Use a build with a shared NCCL, as PyPI's are."
        )
    found = []
    for name in raw._NCCL_FUNCTIONS:
        if library := next(
            (it for it in (everywhere, home) if hasattr(it, name)), None
        ):
            found.append(
                raw.nccl_function(name=name.encode(), address=address_of(library, name))
            )
    functions = (raw.nccl_function * len(found))(*found)
    return raw.nccl_options(
        functions=functions, function_count=len(found), shared=raw.ON
    )


def _abandon_if_gone(handle: int, comm: object, device: int) -> None:
    """If its owner has destroyed the communicator already, NCCL may not be called with it."""
    if _address(comm, device) == 0:
        raw.nccl_abandon(handle)


def _close(handle: int, comm: object, device: int) -> None:
    _abandon_if_gone(handle, comm, device)
    raw.registrar_close(handle)


class Registrar(Handle):
    """A handle of its own to the communicator's one registrar. It keeps the communicator from being collected."""

    def __init__(self, comm: object, device: int) -> None:
        address = _address(comm, device)
        if address == 0:
            raise ValueError(
                "the communicator has been destroyed, or not made yet. In PyTorch, pass device_id to "
                "init_process_group, or run one collective on the group first."
            )
        self.comm, self._device = comm, device
        self.handle = output(raw.registrar_nccl, address, _options(comm))
        self._finalizer = when_collected(self, _close, self.handle, comm, device)

    def abandon_if_gone(self) -> None:
        _abandon_if_gone(self.handle, self.comm, self._device)

    def close(self) -> None:
        """If it is refused, it can be called again."""
        if self._finalizer.alive:
            _close(self.handle, self.comm, self._device)
            self._finalizer.detach()
