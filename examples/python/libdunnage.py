"""The few calls of libdunnage that the examples need, through ctypes. Put its folder on LD_LIBRARY_PATH."""

import ctypes
import json
from typing import Any

SONAME = "libdunnage.so.0"
library = ctypes.CDLL(SONAME)
library.dunnage_last_error.restype = ctypes.c_char_p


def call(name: str, *arguments: object) -> None:
    """Calls a function that returns a status. Wrap addresses and sizes in ctypes' types."""
    if library[f"dunnage_{name}"](*arguments) != 0:
        raise RuntimeError(library.dunnage_last_error().decode())


def output(name: str, *arguments: object) -> ctypes.c_void_p:
    """Calls a function whose last argument receives a handle or an address."""
    result = ctypes.c_void_p()
    call(name, *arguments, ctypes.byref(result))
    return result


def address_of(name: str) -> int:
    """The address of a function, for a framework to call."""
    return ctypes.cast(library[f"dunnage_{name}"], ctypes.c_void_p).value or 0


def region_at(address: int) -> dict[str, Any]:
    """The snapshot's entry for the region that holds an address, with its pool and its registrations."""
    text = output("snapshot")
    snapshot = json.loads(ctypes.string_at(text))
    ctypes.CDLL(None).free(text)
    for region in snapshot["regions"]:
        if 0 <= address - region["info"]["base"] < region["info"]["bytes"]:
            return dict(region)
    raise LookupError(f"dunnage has no region at {address:#x}")
