"""Loading libdunnage, and turning its statuses into exceptions."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

_HERE = Path(__file__).resolve().parent
# In a wheel the package holds the installed tree. Otherwise it is the tree's share/dunnage/python/dunnage.
_PREFIX = _HERE if (_HERE / "lib").is_dir() else _HERE.parents[3]
COMMAND = _PREFIX / "bin/dunnage"
SONAME = "libdunnage.so.0"
_SHORTAGES = (7, 8)  # DUNNAGE_ERROR_OUT_OF_MEMORY and DUNNAGE_ERROR_LIMIT_REACHED


class Error(RuntimeError):
    """A call failed. The message names the cause and the remedy, and `status` is one of `raw.ERROR_*`."""

    status: int


class OutOfMemoryError(Error, MemoryError):
    """The device is full, or the pool is at its limit."""


def loaded(name: str, mode: int = 0) -> ctypes.CDLL | None:
    """The library of this name, if the process already has it."""
    try:
        return ctypes.CDLL(name, mode | os.RTLD_NOLOAD)
    except OSError:
        return None


def address_of(library: ctypes.CDLL, name: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(library, name))


# A second copy would be a second runtime, so one that C code has loaded comes first. It is global for `native` below.
library = loaded(SONAME, os.RTLD_GLOBAL) or ctypes.CDLL(
    str(_PREFIX / "lib" / SONAME), os.RTLD_GLOBAL
)
# The functions in ffi/python/native. They keep the interpreter's lock.
native = ctypes.PyDLL(str(_PREFIX / "lib/dunnage/libdunnage_python.so"))


def function(
    name: str, result: Any, *arguments: Any, within: ctypes.CDLL = library
) -> Any:
    """A C function with these types."""
    try:
        found = within[name]
    except AttributeError:

        def missing(*_: object) -> None:
            raise ImportError(
                f"the libdunnage that this process had loaded is older than the Python package, and lacks {name}. "
                "Import dunnage before the C code that uses it, or update that copy."
            )

        return missing
    found.restype, found.argtypes = result, arguments
    return found


_last_error = function("dunnage_last_error", ctypes.c_char_p)


def error_of(status: int) -> Error:
    """The exception for the call that has just failed on this thread."""
    kind = OutOfMemoryError if status in _SHORTAGES else Error
    error = kind(_last_error().decode(errors="replace"))
    error.status = status
    return error


def _check(status: int, *_: object) -> None:
    if status:
        raise error_of(status)


def checked(name: str, *arguments: Any) -> Callable[..., None]:
    """A function of libdunnage that returns a status."""
    found = function(name, ctypes.c_int32, *arguments)
    found.errcheck = _check
    return found


def output(call: Callable[..., None], *arguments: object) -> int:
    """The handle or address that a function writes to its last argument."""
    result = ctypes.c_void_p()
    call(*arguments, result)
    return result.value or 0


class Struct(ctypes.Structure):
    """A struct of dunnage.h, which starts with its size set and takes only its own fields."""

    def __init__(self, **fields: object) -> None:
        names = [field[0] for field in self._fields_]
        if unknown := fields.keys() - names:
            raise TypeError(f"{type(self).__name__} has no field {unknown.pop()!r}")
        if "struct_size" in names:
            fields.setdefault("struct_size", ctypes.sizeof(self))
        super().__init__(**fields)

    def __repr__(self) -> str:
        names = [field[0] for field in self._fields_ if field[0] != "struct_size"]
        values = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({values})"
