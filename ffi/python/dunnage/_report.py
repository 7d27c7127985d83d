"""What the process's pools and registrars hold."""

import ctypes
import json
import os
import subprocess
from typing import Any

from . import raw
from ._library import COMMAND, function, output

_free = function("free", None, ctypes.c_void_p, within=ctypes.CDLL(None))


def snapshot() -> dict[str, Any]:
    """All pools, buffers, registrars and regions, those of C code too."""
    text = output(raw.snapshot)
    try:
        return json.loads(ctypes.string_at(text))
    finally:
        _free(text)


def report(path: str | os.PathLike[str]) -> None:
    """Draws the snapshot as one HTML page."""
    command = [str(COMMAND), "report", "-", "--output", os.path.abspath(path)]
    done = subprocess.run(
        command, input=json.dumps(snapshot()), stderr=subprocess.PIPE, text=True
    )
    if done.returncode != 0:
        raise OSError(done.stderr.removeprefix("dunnage: ").strip())
