#!/usr/bin/env python3
"""Draws the medians in a results file of measure.py as one SVG, on stdout."""

import sys
from pathlib import Path
from statistics import median
from xml.sax.saxutils import escape

from bench.process import Tail
from standin.io import Json

PANELS = [
    ("wall_ms", "ms a step"),
    ("worker_cpu_ms", "worker CPU ms a step"),
    ("steps_per_s", "steps a second (more wins)"),
    ("rss_idle_mb", "idle MB"),
    ("startup_s", "seconds to start"),
]
NAMES, PANEL, BAR, LINE, TOP = 180, 190, 130, 22, 34


def text(x: float, y: float, words: str, weight: str = "normal") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{weight}">{escape(words)}</text>'


def panel(rows: list[Json], peers: list[str], index: int) -> list[str]:
    (column, title), left = PANELS[index], NAMES + index * PANEL
    values = [median(row[column] for row in rows if row["peer"] == peer) for peer in peers]
    shapes = [text(left, TOP - 12, title, "bold")]
    for place, (peer, value) in enumerate(zip(peers, values, strict=True)):
        top, width = TOP + place * LINE, BAR * value / max(values)
        colour = "#0b6bcb" if peer == "abide" else "#b4bcc6"
        shapes += [
            f'<rect x="{left}" y="{top}" width="{width:.1f}" height="15" fill="{colour}"/>',
            text(left + width + 5, top + 12, f"{value:.2g}" if value < 10 else f"{value:.0f}"),
        ]
    return shapes


def main() -> None:
    rows = [row for row in Tail(Path(sys.argv[1])).rows() if "wall_ms" in row]
    rows = [row for row in rows if not row["peer"].startswith(("floor", "abide+"))]
    peers = list(dict.fromkeys(row["peer"] for row in rows))
    width, height = NAMES + len(PANELS) * PANEL, TOP + len(peers) * LINE + 6
    shapes = [text(10, TOP + place * LINE + 12, peer) for place, peer in enumerate(peers)]
    shapes += [shape for index in range(len(PANELS)) for shape in panel(rows, peers, index)]
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"')
    print(' font-family="sans-serif" font-size="11" fill="#1f2328">')
    print('<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
