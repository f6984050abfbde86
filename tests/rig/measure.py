#!/usr/bin/env python3
"""Runs workloads against peers and prints one table per workload."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from bench import alone, profile, workloads
from bench.process import Tail
from bench.stack import ROOT, Peer, Stack
from bench.table import table
from standin.io import Json, JsonLines

USUAL = workloads.WORKLOADS | alone.WORKLOADS
WORKLOADS = USUAL | profile.WORKLOADS  # which need perf
USES_TEMPORAL = {
    "abide": True,
    "floor": True,
    "temporal_openai": True,
    "pydantic_temporal": True,
    "langgraph_sqlite": False,
    "pydantic_dbos": False,
}
VARIANTS = [
    "abide+stdio",
    "floor+working",
    "floor+design",
    "temporal_openai+tuned",
    "pydantic_temporal+tuned",
    "pydantic_temporal+rollover",
    "langgraph_sqlite+tuned",
]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--venvs", type=Path, required=True, help="one virtualenv per peer")
    add("--abide", type=Path, required=True, help="a build with the profile `dist`")
    add("--floor", type=Path, required=True, help="the example `floor`, with the same profile")
    add("--temporal", default="temporal", help="the Temporal CLI")
    labels = [*USES_TEMPORAL, *VARIANTS]
    usual = sorted(label for label in labels if not label.endswith("+rollover"))
    add("--peers", nargs="+", choices=labels, default=usual)
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=list(USUAL))
    add("--repeat", type=int, default=1, help="0 only prints what --results holds")
    add("--port", type=int, default=17400, help="first of five loopback ports")
    add("--results", type=Path, help="JSON-lines file to append to and print from")
    add("--keep", action="store_true", help="keep each run's logs and databases")
    return parser.parse_args()


def takes_part(label: str, workload: str) -> bool:
    if label.startswith(("floor", "abide+")):
        return workload in ("timings", "own_queue")
    return label == "abide" or workload not in [*alone.WORKLOADS, *profile.WORKLOADS, "own_queue"]


def measure(args: argparse.Namespace, label: str, workload: str) -> Json:
    name, _, variant = label.partition("+")
    python = args.venvs.absolute() / name / "bin" / "python"
    peer = Peer([str(python), str(ROOT / "peers" / f"{name}.py")], USES_TEMPORAL[name], variant)
    if name == "abide":
        peer = Peer(
            [str(args.abide.absolute())], uses_temporal=True, variant=variant, is_abide=True
        )
    if name == "floor":
        peer = Peer([str(args.floor.absolute())], uses_temporal=True, variant=variant)
    cli = os.path.abspath(shutil.which(args.temporal) or args.temporal)
    start_dev = [cli, "server", "start-dev"]
    work = Path(tempfile.mkdtemp(prefix=f"rig-{label}-{workload}-"))
    row: Json = {"peer": label, "workload": workload, "at": time.strftime("%FT%T%z")}
    row["load"] = os.getloadavg()[0]
    try:
        with ExitStack() as children:
            row |= WORKLOADS[workload][0](Stack(children, peer, work, args.port, start_dev))
    except (OSError, RuntimeError, ValueError, subprocess.SubprocessError) as error:
        row["rig_error"] = repr(error)
    if args.keep or "rig_error" in row:
        print(f"kept {work}", file=sys.stderr)
    else:
        shutil.rmtree(work)
    return row


def uncache(programs: list[Path]) -> None:
    """Linux maps more of a program that has just been written than of one read from disk."""
    os.sync()
    for program in filter(Path.is_file, programs):
        with program.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> int:
    args = parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwind, so that children end too
    uncache([args.abide, args.floor, *args.venvs.rglob("*.so*")])
    results = JsonLines(args.results)
    rows: list[Json] = []
    for workload in args.workloads:
        for label in args.peers * args.repeat:
            if not takes_part(label, workload):
                continue
            rows.append(measure(args, label, workload))
            results.append(rows[-1])
            print(rows[-1], file=sys.stderr)
    shown = Tail(args.results).rows() if args.results else rows
    for workload in args.workloads:
        own = [row for row in shown if row["workload"] == workload]
        print(f"\n### {workload}\n\n{table(own, WORKLOADS[workload][1])}")
    return int(any("rig_error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
