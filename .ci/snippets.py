"""Compiles every snippet in README.md and docs/, and runs those in Rust that are not marked `no_run`.

A snippet is a run of statements. What it takes for granted goes in a comment just above it, which readers do not see:

    <!-- given dunnage_pool *pool; size_t bytes; -->
    ```c
"""

import json
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FENCE = re.compile(
    r"(?:^ *<!-- given\s(?P<given>(?:(?!-->).)*)-->\s*?)?"
    r"^ *(?P<fence>```+|~~~+)(?P<info>[^\n]*)\n(?P<code>.*?)^ *(?P=fence)$",
    re.M | re.S,
)
NOT_PROGRAMS = {"cmake", "console", "json", "text", "toml"}
C_FLAGS = "-fsyntax-only -Wall -Wextra -Werror -Wno-unused -Iffi/include -Iffi/sim/include".split()

Command = list[str | Path]


@dataclass
class Snippet:
    page: Path
    line: int
    info: str
    given: str
    code: str

    def __str__(self) -> str:
        return f"{self.page}:{self.line}"


def snippets(page: Path) -> Iterator[Snippet]:
    text = (ROOT / page).read_text()
    for found in FENCE.finditer(text):
        line = text.count("\n", 0, found.start("fence")) + 1
        given, code = (textwrap.dedent(found[part] or "") for part in ("given", "code"))
        yield Snippet(page, line, found["info"].strip(), given, code)


def in_function(snippet: Snippet, header: str) -> str:
    """The snippet as a function's body. Its own `#include` lines go first."""
    includes = "".join(re.findall(r"^#include.*\n", snippet.code, re.M))
    body = re.sub(r"^#include.*", "", snippet.code, flags=re.M)
    start = f"#include <stdio.h>\n#include <{header}>\n{includes}{snippet.given}\nvoid snippet(void) {{\n"
    return f'{start}#line {snippet.line + 1} "{snippet.page}"\n{body}}}\n'


def as_doctest(snippet: Snippet) -> str:
    given = "".join(f"# {line}\n" for line in snippet.given.splitlines())
    has_ending = "fn main" in snippet.code or re.search(r"^# Ok\b", snippet.code, re.M)
    ending = "" if has_ending else "# Ok::<(), Box<dyn std::error::Error>>(())\n"
    return f"# {snippet}\n\n```{snippet.info}\n{given}{snippet.code}{ending}```\n"


def check_of(snippet: Snippet, scratch: Path) -> tuple[str, str, Command] | None:
    """A file's suffix, its text, and the command that checks it. None for a language that is not known."""
    whole = f"{snippet.given}\n{snippet.code}"
    match snippet.info:
        case "c":
            return (
                "c",
                in_function(snippet, "dunnage.h"),
                ["mpicc", "-std=gnu11", *C_FLAGS],
            )
        case "cpp":
            return (
                "cpp",
                in_function(snippet, "dunnage.hpp"),
                ["mpicxx", "-std=c++17", "-DOMPI_SKIP_MPICXX", *C_FLAGS],
            )
        case "fortran":
            modules = sorted(ROOT.glob("ffi/fortran/*.f90"))
            command: Command = ["mpifort", "-fsyntax-only", f"-J{scratch}", *modules]
            return (
                "F90",
                f"use dunnage\nuse dunnage_mpi\nimplicit none\n{whole}end\n",
                command,
            )
        case "python":
            return (
                "py",
                whole,
                [
                    sys.executable,
                    "-m",
                    "mypy",
                    "--cache-dir=target/mypy",
                    "--ignore-missing-imports",
                ],
            )
        case "sh":
            return "sh", whole, ["bash", "-n"]
    return None


def rustdoc() -> Command:
    build = [
        "cargo",
        "build",
        "--locked",
        "--lib",
        "--message-format=json-render-diagnostics",
    ]
    messages = map(json.loads, subprocess.check_output(build, cwd=ROOT).splitlines())
    files = [
        Path(file) for message in messages for file in message.get("filenames", [])
    ]
    library = next(file for file in files if file.name == "libdunnage.rlib")
    return [
        "rustdoc",
        "--test",
        "--edition=2024",
        f"-L{library.parent}/deps",
        f"--extern=dunnage={library}",
    ]


def passes(name: object, command: Command, file: Path, text: str) -> bool:
    file.write_text(text)
    done = subprocess.run([*command, file], cwd=ROOT, capture_output=True, text=True)
    if done.returncode != 0:
        print(f"{name} failed:\n{done.stdout}{done.stderr}")
    return done.returncode == 0


def main(scratch: Path) -> int:
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    found = [
        it
        for page in pages
        for it in snippets(page.relative_to(ROOT))
        if it.info not in NOT_PROGRAMS
    ]
    rust = [snippet for snippet in found if snippet.info in ("rust", "rust,no_run")]
    outcomes = [
        passes(
            "Rust", rustdoc(), scratch / "manual.md", "\n".join(map(as_doctest, rust))
        )
    ]
    for snippet in (snippet for snippet in found if snippet not in rust):
        if check := check_of(snippet, scratch):
            suffix, text, command = check
            outcomes.append(
                passes(snippet, command, scratch / f"snippet.{suffix}", text)
            )
        else:
            print(
                f"{snippet}: nothing checks a fence marked `{snippet.info}`. Name its language, or use `text`."
            )
            outcomes.append(False)
    print(
        f"{len(found)} snippets, {len(rust)} in Rust: {'all pass' if all(outcomes) else 'some FAILED'}"
    )
    return int(not all(outcomes))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
