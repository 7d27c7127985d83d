"""Fails if a module of the library uses one that src/lib.rs lists after it, or uses the simulator."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ALLOWED = {
    # `Error` wraps the three libraries' failures, and everything returns it.
    ("error", "sys"),
    # A runtime owns the registry of its pools, which outlive their handles.
    ("runtime", "pool"),
    # It also lists who holds each communicator's registrar.
    ("runtime", "registrar"),
}


def code_of(file: Path) -> str:
    """The file without its comments and unit tests, which may name anything."""
    return re.sub(
        r"//.*|(?m:^#\[cfg\(test\)\]\nmod \w+ \{\n(?s:.*?)^\})", "", file.read_text()
    )


def heads(path: str) -> list[str]:
    """The first name of each branch at the start of `path`: `{a::{b, c}, D}` gives a and D."""
    if not path.startswith("{"):
        return re.findall(r"^(?:\w+|\*)", path)
    depth, outer = 0, ""
    for character in path:
        depth += (character == "{") - (character == "}")
        if depth == 0:
            break
        outer += character if depth == 1 else ""
    return re.findall(r"[{,]\s*(\w+|\*)", outer.replace("::{", ""))


def names_from_root(file: Path, depth: int) -> Iterator[str]:
    code = code_of(file)
    for root in re.finditer(rf"(?<![\w:])(?:crate::|(?:super::){{{depth}}})", code):
        yield from heads(code[root.end() :])


def breaches(source: Path) -> Iterator[str]:
    root = code_of(source / "lib.rs")
    order = re.findall(r"(?m)^(?:pub\S* )?mod (\w+);", root)
    home = {module: module for module in order}
    for module, names in re.findall(
        r"(?m)^(?:pub\S* )?use (?:crate::)?(\w+)::([^;]*);", root
    ):
        home |= dict.fromkeys(re.findall(r"(\w+)\s*(?:[,}]|$)", names), module)
    for file in sorted(source.rglob("*.rs")):
        place = [
            part
            for part in file.relative_to(source).with_suffix("").parts
            if part != "mod"
        ]
        if place[0] in ("lib", "bin") or place[-1] == "tests":
            continue
        for name in sorted(set(names_from_root(file, len(place)))):
            user, used = place[0], home.get(name)
            if used is None:
                yield f"{file} uses crate::{name}, which src/lib.rs does not place in a module"
            elif used != user and (user, used) not in ALLOWED:
                if used == "sim" or order.index(used) > order.index(user):
                    yield f"{file} uses crate::{name}, but {user} may not use {used}"


if __name__ == "__main__":
    sys.exit("\n".join(breaches(Path(sys.argv[1]))) or 0)
