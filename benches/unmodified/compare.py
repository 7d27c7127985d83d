"""Runs the program built from operations.c with and without --zero-copy in turn, and compares the medians."""

import argparse
import statistics
import subprocess
from collections import defaultdict

Case = tuple[str, str, int]


def measure(command: list[str], times: dict[Case, list[float]]) -> str:
    """Adds one run's figures to `times`, and returns its heading."""
    done = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, timeout=60
    )
    heading, *lines = done.stdout.splitlines()
    for what, memory, size, microseconds in map(str.split, lines):
        times[what, memory, int(size)].append(float(microseconds))
    return heading


def size_text(size: int) -> str:
    return f"{size >> 20} MiB" if size >= 1 << 20 else f"{size >> 10} KiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--dunnage", default="dunnage", help="the command")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    flag = [arguments.dunnage, "run", "--zero-copy", "--"]
    without: dict[Case, list[float]] = defaultdict(list)
    under: dict[Case, list[float]] = defaultdict(list)
    for _ in range(arguments.rounds):
        heading = measure([arguments.program], without)
        measure([*flag, arguments.program], under)
    print(heading)
    print("# µs without the flag, µs with it, and how many times faster that is.")
    print("# ! marks what is slower by both 5 µs and 3%.")
    for case in without:
        what, memory, size = case
        before, after = statistics.median(without[case]), statistics.median(under[case])
        mark = " !" if after > max(before + 5, before * 1.03) else ""
        figures = f"{before:9.1f} {after:9.1f} {before / after:6.2f}{mark}"
        print(f"{what:20} {memory:16} {size_text(size):>8} {figures}")


if __name__ == "__main__":
    main()
