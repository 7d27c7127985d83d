"""An installed tree's files and symbols, and what its C headers declare."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pycparser import CParser, c_ast, c_generator
from shell import run

# The parser sees no system header, and only needs to know that these are types.
FOREIGN_TYPES = ["size_t", "ssize_t", "MPI_Comm", "MPI_Fint"] + [
    f"{sign}int{width}_t" for sign in ("", "u") for width in (8, 16, 32, 64, "ptr")
]


def spelling(node: Any) -> str:
    """A type without the names of what has it, or of its parameters."""

    def forget_names(inner: Any) -> None:
        if isinstance(inner, c_ast.TypeDecl):
            inner.declname = None
        for child in inner:
            forget_names(child)

    forget_names(node)
    text: str = c_generator.CGenerator().visit(c_ast.Typename(None, [], None, node))
    return (
        text.replace("struct dunnage_", "dunnage_")
        .replace(" )", ")")
        .replace(" ,", ",")
        .strip()
    )


def declarations(source: str) -> Iterator[tuple[str, ...]]:
    """Each as a format for printf and its arguments, so that the compiler gives the numbers."""
    for node in CParser().parse(source).ext[len(FOREIGN_TYPES) :]:
        node = node.decl if isinstance(node, c_ast.FuncDef) else node
        name, inner = node.name, getattr(node.type, "type", None)
        if isinstance(node.type, c_ast.Enum):
            yield from (constant(value.name) for value in node.type.values)
        elif isinstance(inner, c_ast.Struct) and inner.decls:
            can_grow = inner.decls[0].name == "struct_size"
            yield (
                (f"struct {name} can grow",)
                if can_grow
                else (f"struct {name} has %zu bytes", f"sizeof({name})")
            )
            for field in inner.decls:
                yield (
                    f"{name}.{field.name} at %zu: {spelling(field.type)}",
                    f"offsetof({name}, {field.name})",
                )
        else:
            yield (
                f"{'typedef ' * isinstance(node, c_ast.Typedef)}{name}: {spelling(node.type)}",
            )


def constant(name: str) -> tuple[str, str]:
    return f"{name} = %lld", f"(long long)({name})"


def macros(definitions: str) -> Iterator[tuple[str, ...]]:
    for name, parameters, body in sorted(
        re.findall(r"^#define (DUNNAGE_\w+)(\(.*?\))? (.+)", definitions, re.M)
    ):
        is_number = (
            not parameters and name != "DUNNAGE_VERSION" and re.match(r"[-(]*\d", body)
        )
        yield constant(name) if is_number else (f"macro {name}{parameters}",)


def headers(prefix: Path, scratch: Path) -> list[str]:
    ours = sorted(prefix.rglob("dunnage*.h"))
    text = "".join(f"typedef int {name};\n" for name in FOREIGN_TYPES) + "".join(
        path.read_text() for path in ours
    )
    source, program = scratch / "interface.c", scratch / "interface"
    source.write_text(re.sub(r"^#include.*", "", text, flags=re.M))
    lines = [
        *declarations(run("cc", "-E", "-P", source)),
        *macros(run("cc", "-E", "-dM", source)),
    ]
    calls = "".join(
        f'printf("{line}\\n"{"".join(", " + it for it in values)});\n'
        for line, *values in lines
    )
    source.write_text(
        f"#include <stdio.h>\n#include <dunnage.h>\nint main(void) {{\n{calls}}}\n"
    )
    run("cc", f"-I{prefix}/include", source, "-o", program)
    return run(program).splitlines()


def facts(prefix: Path, scratch: Path) -> list[str]:
    files = sorted(
        str(path.relative_to(prefix)) for path in prefix.rglob("*") if not path.is_dir()
    )
    found = [
        f"file {file}"
        for file in files
        if not re.search(r"\.so\.\d+\.\d|^share/", file)
    ]
    found += re.findall(
        r"soname: \S+", run("readelf", "-d", prefix / "lib/libdunnage.so")
    )
    for library in ("libdunnage.so", "libdunnage_hooks.so"):
        symbols = run(
            "nm", "-D", "--defined-only", prefix / "lib" / library, LC_ALL="C"
        )
        found += [
            f"{library} exports {name}"
            for name in re.findall(r" (dunnage_\w+)", symbols)
        ]
    return found + [it for it in headers(prefix, scratch) if "_detail_" not in it]
