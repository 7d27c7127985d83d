#!/usr/bin/env python3
"""Draws the README's chart from what the benchmarks wrote with --json."""

import argparse
import json
import math
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Bar:
    benchmark: str
    table: str
    comparison: str
    work: str
    peer: str


ALLOCATORS = "the fastest of PyTorch, RMM and cudaMallocAsync"
BARE = "dunnage in C, bare handle, times"
BARS = [
    Bar(
        "exchange",
        "exchange-8MiB",
        "bare handle, times",
        "Allocate, exchange and free 8 MiB",
        "ncclMemAlloc with registration",
    ),
    Bar("allocators", "one-size", BARE, "Allocate and free, one size", ALLOCATORS),
    Bar("allocators", "churn-1-thread", BARE, "The same, mixed sizes", ALLOCATORS),
    Bar("allocators", "churn-8-threads", BARE, "The same on 8 threads", ALLOCATORS),
    Bar(
        "allocators", "hand-over-random", BARE, "Freeing on another stream", ALLOCATORS
    ),
    Bar("lookup", "acquire-1k", "UCX", "Look up pool memory", "UCX's cache"),
    Bar("lookup", "foreign-1k", "UCX", "Look up cudaMalloc memory", "UCX's cache"),
]
WIDTH, LEFT, RIGHT, TOP, ROW = 760, 385, 700, 62, 42


def measured(reports: list[dict[str, Any]], bar: Bar) -> tuple[float, str | None]:
    """The bar's ratio, and the GPU that it was measured on."""
    runs = (
        report
        for report in reports
        if report["benchmark"] == bar.benchmark and not report["quick"]
    )
    for entry in (entry for report in runs for entry in report["tables"]):
        if entry["name"] == bar.table and "table" in entry:
            for comparison in entry["table"]["comparisons"]:
                if bar.comparison in comparison["what"] and comparison["value"]:
                    return comparison["value"], entry["table"]["machine"]["gpu"]
    sys.exit(
        f"no file has a ratio for {bar.table}. Run {bar.benchmark} on a GPU with its peers and --json."
    )


def draw(ratios: list[float], gpu: str) -> str:
    least = math.floor(math.log10(min(1.0, *ratios)))
    decades = math.ceil(math.log10(max(10.0, *ratios))) - least
    bottom = TOP + ROW * len(BARS)

    def x(ratio: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (math.log10(ratio) - least) / decades, 1)

    def text(left: float, base: float, words: str, style: str = "") -> str:
        return (
            f'<text x="{left}" y="{base}" {style}>{escape(words, quote=False)}</text>'
        )

    faint = 'font-size="12" fill="#59636e"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" width="{WIDTH}" '
        'font-family="system-ui, sans-serif" font-size="14" fill="#1f2328">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        text(
            16,
            26,
            "How many times faster dunnage is",
            'font-size="17" font-weight="600"',
        ),
        text(
            16,
            45,
            f"{gpu}. Each beside its peer in one run. The scale is logarithmic.",
            faint,
        ),
    ]
    for tick in (10**power for power in range(least, least + decades + 1)):
        parts.append(f'<path d="M{x(tick)} {TOP}V{bottom}" stroke="#d1d9e0"/>')
        parts.append(
            text(x(tick), bottom + 17, f"{tick}×", f'{faint} text-anchor="middle"')
        )
    for index, (bar, ratio) in enumerate(zip(BARS, ratios, strict=True)):
        top, colour = TOP + ROW * index, "#0969da" if ratio >= 1 else "#cf222e"
        parts += [
            text(16, top + 18, bar.work),
            text(16, top + 33, f"against {bar.peer}", faint),
            f'<path d="M{x(1)} {top + 21}H{x(ratio)}" stroke="{colour}" stroke-width="22"/>',
            text(
                max(x(1), x(ratio)) + 6,
                top + 26,
                f"{ratio:.{(ratio < 10) + (ratio < 1)}f}×",
                'font-weight="600"',
            ),
        ]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="RESULTS.json")
    reports = []
    for path in parser.parse_args().files:
        try:
            report = json.loads(path.read_bytes())
            reports.append(
                {key: report[key] for key in ("benchmark", "quick", "tables")}
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            sys.exit(
                f"{path} is not a benchmark's results ({error!r}). Write it with --json."
            )
    ratios, gpus = zip(*(measured(reports, bar) for bar in BARS), strict=True)
    sys.stdout.write(
        draw(list(ratios), " and ".join(sorted({gpu for gpu in gpus if gpu})))
    )


if __name__ == "__main__":
    main()
