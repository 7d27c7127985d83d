"""The documented Rust items, from rustdoc's JSON by way of the public-api crate."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shell import HERE, run

Item = dict[str, Any]

# No program relies on these lines: a trait that is absent or unstable, a destructor, or an inherent impl's heading.
IRRELEVANT = re.compile(
    r"impl\b(?!.* for )|impl.* (!\w+|Freeze|UnsafeUnpin|StructuralPartialEq|Drop) for "
)


def plain(line: str) -> str:
    """Drops what can change without a program noticing: the modules of other crates, and private fields."""
    line = re.sub(r"\b(?:core|alloc|std|dunnage::sys)::(?:[a-z_]+::)*", "", line)
    line = re.sub(r"\b(bytemuck|cudarc|serde)(?:_core)?::(?:[a-z_]+::)*", r"\1::", line)
    return re.sub(r"\(_(, _)*\)$", "", line).replace("dunnage::", "")


def closed(item: Item, index: dict[str, Item]) -> Iterator[str]:
    """What cannot be added to, as programs match it or write it in full. An addition changes the line."""
    ((sort, inner),) = item["inner"].items()
    if sort == "trait":
        members = [index[str(member)] for member in inner["items"]]
        required = [
            it["name"]
            for it in members
            if not it["inner"].get("function", {}).get("has_body")
        ]
        yield f"requires only: {', '.join(sorted(required))}"
        yield from ["can be dyn"] if inner["is_dyn_compatible"] else []
    elif (
        sort in ("enum", "struct", "variant") and "non_exhaustive" not in item["attrs"]
    ):
        # A tuple's fields are in its own line.
        kind = inner.get("kind")
        parts = (
            inner
            if sort == "enum"
            else isinstance(kind, dict) and (kind.get("plain") or kind.get("struct"))
        )
        if parts and not (
            parts.get("has_stripped_fields") or parts.get("has_stripped_variants")
        ):
            names = [
                index[str(part)]["name"]
                for part in parts.get("variants", parts.get("fields"))
            ]
            yield f"has only: {', '.join(sorted(names))}"
        elif kind == "unit":
            yield "has no fields"


def facts() -> list[str]:
    as_json = ["-Zunstable-options", "--output-format=json"]
    run(
        "cargo",
        "rustdoc",
        "--locked",
        "--lib",
        "--all-features",
        "--",
        *as_json,
        RUSTDOC=str(HERE / "rustdoc"),
    )
    metadata = json.loads(run("cargo", "metadata", "--no-deps", "--format-version=1"))
    path = Path(metadata["target_directory"], "doc/dunnage.json")
    listing = run("cargo", "run", "--locked", "--package=dunnage-interface", "--", path)
    index: dict[str, Item] = json.loads(path.read_text())["index"]
    impls = [
        item["inner"]["impl"] for item in index.values() if "impl" in item["inner"]
    ]
    of_traits = {
        str(member) for impl in impls if impl["trait"] for member in impl["items"]
    }
    package = next(
        package for package in metadata["packages"] if package["name"] == "dunnage"
    )
    found = [f"feature {name}" for name in package["features"]]
    for row in listing.splitlines():
        number, line = plain(row).split(" ", 1)
        is_trait_method = number in of_traits and "function" in index[number]["inner"]
        if not is_trait_method and not IRRELEVANT.match(line):
            found += [
                line,
                *(f"{line} {fact}" for fact in closed(index[number], index)),
            ]
    return found
