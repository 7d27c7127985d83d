"""The command's flags, and the settings."""

import re
from pathlib import Path

from shell import ROOT, run


def facts(prefix: Path) -> list[str]:
    dunnage = prefix / "bin/dunnage"
    commands = re.findall(r"(?m)^  (?!help)([a-z]+) ", run(dunnage, "--help"))
    flags = [
        f"dunnage {command} {flag}"
        for command in commands
        for line in re.findall(r"(?m)^ +(-.*?)(?:  |$)", run(dunnage, command, "-h"))
        for flag in line.split(", ")
    ]
    # A unit test holds this table against the settings that are read.
    table = (ROOT / "docs/settings.md").read_text()
    return flags + re.findall(r"(?m)^\| `(DUNNAGE_\w+)`", table)
