"""The functions of the C++ header."""

import re
from pathlib import Path

from shell import run


def facts(prefix: Path, scratch: Path) -> list[str]:
    """The compiler lists those that are neither templates nor lambdas, and the header's text names the types."""
    header, compiled = prefix / "include/dunnage.hpp", scratch / "header.o"
    run(
        "c++",
        "-x",
        "c++",
        "-fkeep-inline-functions",
        "-c",
        f"-I{header.parent}",
        header,
        "-o",
        compiled,
    )
    symbols = run("nm", "-C", "--defined-only", compiled, LC_ALL="C")
    functions = re.findall(r"(?m) W (dunnage::(?!detail::|.*deleter)[^{\n]*)$", symbols)
    types = re.findall(
        r"(?m)^(?:template.*> )?(?:class|struct) (\w+)", header.read_text()
    )
    return sorted({*functions, *(f"type {name}" for name in types)})
