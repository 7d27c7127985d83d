"""Objects that end something of libdunnage's, when they are closed or collected."""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import TypeVar

Same = TypeVar("Same", bound="Closing")


def when_collected(
    owner: object, end: Callable[..., object], *arguments: object
) -> weakref.finalize:
    """Nothing runs in a forked child, nor at exit, when frameworks and communicators may already be gone."""
    process = os.getpid()
    finalizer = weakref.finalize(
        owner, lambda: os.getpid() == process and end(*arguments)
    )
    finalizer.atexit = False  # type: ignore[misc]
    return finalizer


class Closing:
    """A context manager that closes at the end of its block."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: Same) -> Same:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError(
            f"a dunnage.{type(self).__name__} cannot be copied or pickled, as it owns GPU resources"
        )


class Handle(Closing):
    """An object of the C API."""

    handle: int
    """What C functions take. It is valid until this object is closed or collected."""

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.handle)
