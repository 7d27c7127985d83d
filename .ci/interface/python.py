"""The names and arguments of the Python package. `dunnage.raw` is generated from the C header, which is checked itself."""

import ast
from collections.abc import Iterator

from shell import ROOT

PACKAGE = ROOT / "ffi/python/dunnage"
# Only the package makes their objects.
NOT_CONSTRUCTED = ("Array", "Attachment", "Heap")


def exported(module: ast.Module) -> list[str]:
    """Its `__all__`."""
    for node in module.body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    return []


def is_public(name: str) -> bool:
    return not name.startswith("_") or name.endswith("__")


def function_facts(name: str, function: ast.FunctionDef) -> Iterator[str]:
    """Each argument has a line, so that adding one changes none."""
    yield name
    for place, argument in enumerate(function.args.args):
        if argument.arg not in ("self", "cls"):
            yield f"{name} argument {place}: {argument.arg}"
    for argument in function.args.kwonlyargs:
        yield f"{name} keyword: {argument.arg}"


def class_facts(name: str, definition: ast.ClassDef) -> Iterator[str]:
    """Its methods and attributes."""
    for node in definition.body:
        if isinstance(node, ast.FunctionDef) and is_public(node.name):
            if node.name != "__init__" or definition.name not in NOT_CONSTRUCTED:
                yield from function_facts(f"{name}.{node.name}", node)
    for part in ast.walk(definition):
        if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store):
            if is_public(part.attr):
                yield f"{name}.{part.attr}"


def facts() -> list[str]:
    modules = {it.stem: ast.parse(it.read_text()) for it in PACKAGE.glob("*.py")}
    found: list[str] = []
    for stem, module in modules.items():
        # The package's own names are defined in its private modules.
        is_private = stem.startswith("_")
        home = "dunnage" if is_private else f"dunnage.{stem}"
        names = exported(modules["__init__"] if is_private else module)
        found += (f"{home}.{name}" for name in names)
        for node in module.body:
            if isinstance(node, ast.FunctionDef) and node.name in names:
                found += function_facts(f"{home}.{node.name}", node)
            elif isinstance(node, ast.ClassDef) and node.name in names:
                found += class_facts(f"{home}.{node.name}", node)
    return sorted(set(found))
