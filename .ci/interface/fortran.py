"""The public names of the Fortran modules, with the names of arguments, which callers may use as keywords."""

import re
from collections.abc import Iterator
from pathlib import Path

from shell import run

BLOCK = r"^ *{start}\n(.*?)^ *end {end}"
TYPE = re.compile(
    BLOCK.format(start=r"type, bind\(c\) :: (\w+)", end="type"), re.M | re.S
)
PROCEDURE = re.compile(
    BLOCK.format(
        start=r"(function|subroutine) (dunnage_\w+)\((.*?)\)[^\n]*?(?:result\((\w+)\))?",
        end=r"\1",
    ),
    re.M | re.S,
)
DECLARATION = re.compile(r"^ *(.+) :: (\w+)(\(.+?\))?(?: = (.+))?$", re.M)


def declared(source: str) -> Iterator[tuple[str, str]]:
    """Each name, and something about it."""
    for sort, name, _, value in DECLARATION.findall(source):
        if sort.endswith("parameter"):
            yield (
                name,
                f": {sort}"
                + ("" if name == "DUNNAGE_MODULE_VERSION" else f" = {value}"),
            )
    for name, body in TYPE.findall(source):
        for position, (sort, field, shape, _) in enumerate(
            DECLARATION.findall(body), 1
        ):
            yield name, f"%{field}{shape} is component {position}: {sort}"
    for name in re.findall(r"^ *interface (\w+)", source, re.M):
        yield name, " is generic"
    for _, name, arguments, result, body in PROCEDURE.findall(source):
        sorts = {
            dummy: (shape, sort) for sort, dummy, shape, _ in DECLARATION.findall(body)
        }
        dummies = "; ".join(
            "{}{}: {}".format(dummy, *sorts[dummy])
            for dummy in re.findall(r"\w+", arguments)
        )
        yield (
            name,
            f"({dummies})"
            + (f" -> {sorts[result or name][1]}" if (result or name) in sorts else ""),
        )


def facts(prefix: Path, scratch: Path) -> list[str]:
    found, uses, modules = [], "", sorted(prefix.glob("include/*.f90"))
    for module in modules:
        for name, about in declared(re.sub(r"&\n *", "", module.read_text())):
            found.append(name + about)
            uses += f"use {module.stem}, only: {name}\n"
    # The compiler confirms that each name is public.
    (scratch / "uses.f90").write_text(uses + "end\n")
    run("mpifort", "-fsyntax-only", f"-J{scratch}", *modules, scratch / "uses.f90")
    return found
