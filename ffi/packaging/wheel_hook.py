"""Builds the installed tree, and lays it out inside the Python package.

DUNNAGE_WHEEL_OPTIONS has the options for ffi/install.sh, and is `--portable` by default.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def replace_links(tree: Path) -> None:
    """A wheel cannot hold links, and a copy of a library could be loaded as a second runtime.

    So each library takes its soname, and the name that the linker looks for becomes a script that refers to it.
    """
    links = {link: link.readlink() for link in tree.rglob("*") if link.is_symlink()}
    for link, target in links.items():
        link.unlink()
        if link.suffix == ".so":
            link.write_text(f"INPUT({target})\n")
        else:
            (link.parent / target).rename(link)


def platform(tree: Path) -> str:
    """The tag for the processor and the glibc that the binaries really ask for."""
    binaries = [
        tree / "bin/dunnage",
        *(it for it in tree.rglob("*.so*") if not it.is_symlink()),
    ]
    listing = subprocess.check_output(
        ["readelf", "--file-header", "--version-info", *binaries],
        env=os.environ | {"LC_ALL": "C"},
        text=True,
    )
    glibc = max(map(int, re.findall(r"GLIBC_2\.(\d+)", listing)))
    return f"manylinux_2_{glibc}_{'aarch64' if 'AArch64' in listing else 'x86_64'}"


class InstalledTree(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        tree = Path(self.scratch.name)
        options = os.environ.get("DUNNAGE_WHEEL_OPTIONS", "--portable").split()
        command = ["bash", "ffi/install.sh", *options, str(tree)]
        settings = {"DESTDIR": "", "CARGO_ZIGBUILD_PYTHON_PATH": sys.executable}
        if status := subprocess.call(command, cwd=self.root, env=os.environ | settings):
            raise SystemExit(status)
        build_data.update(pure_python=False, tag=f"py3-none-{platform(tree)}")
        replace_links(tree)
        shutil.copytree(tree / "share/dunnage/python/dunnage", tree, dirs_exist_ok=True)
        shutil.rmtree(tree / "share")
        build_data["force_include"][str(tree)] = "dunnage"

    def finalize(
        self, version: str, build_data: dict[str, Any], artifact_path: str
    ) -> None:
        self.scratch.cleanup()
