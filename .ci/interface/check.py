"""Fails if the interface has lost or changed anything that the baselines beside this file record.

Each language's interface is listed as lines, one for each thing that a program can rely on, so additions pass. If a
line changes in a way that breaks no program, as when a function becomes `const`, edit it in the baseline. Rust is read
from rustdoc's JSON, so a new toolchain can need a newer `public-api` crate.
"""

import argparse
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import c
import command
import cpp
import fortran
import python
import rust
from shell import HERE, run

IMPL = re.compile(r"(impl(?:<.*?>)? )([\w:]+(?: \+ [\w:]+)*)( for .*)")


def read(baseline: Path) -> set[str]:
    facts: set[str] = set()
    for line in baseline.read_text().splitlines():
        impl = IMPL.fullmatch(line)
        facts.update(
            [impl[1] + trait + impl[3] for trait in impl[2].split(" + ")]
            if impl
            else [line]
        )
    return facts


def write(baseline: Path, facts: list[str]) -> None:
    """The traits of one type share a line."""
    lines: dict[tuple[str, str], list[str]] = defaultdict(list)
    for fact in dict.fromkeys(facts):
        impl = IMPL.fullmatch(fact)
        lines[(impl[1], impl[3]) if impl else (fact, "")].append(
            impl[2] if impl else ""
        )
    baseline.write_text(
        "".join(
            start + " + ".join(traits) + end + "\n"
            for (start, end), traits in lines.items()
        )
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--record",
        action="store_true",
        help="if nothing is lost, add what is new to the baselines",
    )
    record = parser.parse_args().record
    with tempfile.TemporaryDirectory() as folder:
        scratch, prefix = Path(folder), Path(folder, "prefix")
        run("ffi/install.sh", "--debug", prefix)
        listed = {
            "c": c.facts(prefix, scratch),
            "command": command.facts(prefix),
            "cpp": cpp.facts(prefix, scratch),
            "fortran": fortran.facts(prefix, scratch),
            "python": python.facts(),
            "rust": rust.facts(),
        }
    is_broken = False
    for language, facts in listed.items():
        baseline = HERE / f"{language}.txt"
        recorded = set() if record and not baseline.exists() else read(baseline)
        lost, new = sorted(recorded - set(facts)), sorted(set(facts) - recorded)
        print(
            f"{language}: {len(recorded)} recorded, {len(lost)} lost or changed, {len(new)} new"
        )
        if lost:
            print(
                *[f"  - {fact}" for fact in lost],
                *[f"  + {fact}" for fact in new],
                sep="\n",
            )
            is_broken = True
    if is_broken:
        print(
            "Released programs rely on the lines marked `-`. Put them back: see docs/compatibility.md."
        )
    elif record:
        for language, facts in listed.items():
            write(HERE / f"{language}.txt", facts)
    return int(is_broken)


if __name__ == "__main__":
    sys.exit(main())
