"""The manual's tables, from result rows. Repeats show as `median (lowest to highest)`."""

from collections.abc import Iterable
from statistics import median
from typing import Any

from standin.io import Json

from .catalogue import (
    CACHING_PEERS,
    CLAUDE_PEERS,
    FAR_ABIDE,
    GPT_PEERS,
    TUNED_PEERS,
    WORKLOADS,
    Workload,
)
from .peer import LABELS, Peer

MISSING = "not measured"


def report(rows: list[Json]) -> str:
    sections = list(dict.fromkeys(row["machine"] for row in rows))
    if foreign := [row["foreign_cpu_pct"] for row in rows if "foreign_cpu_pct" in row]:
        sections.append(
            f"During `timings`, other programs used up to {max(foreign):.0f}% of a core."
        )
    sections += ["## Targets", _targets(rows)]
    for name, workload in WORKLOADS.items():
        if own := [row for row in rows if row["workload"] == name]:
            sections += [f"## {workload.title}", _table(own, workload)]
    if failed := [row for row in rows if "rig_error" in row]:
        lines = (f"- `{row['workload']}`, `{row['peer']}`: {row['rig_error']}" for row in failed)
        sections += ["## Failed or cut short", "\n".join(lines)]
    return "\n\n".join(sections) + "\n"


def _targets(rows: list[Json]) -> str:
    def figure(workload: str, label: str, key: str) -> float | None:
        own = (row for row in rows if (row["workload"], row["peer"]) == (workload, label))
        values = [row[key] for row in own if key in row]
        return median(values) if values else None

    def alone(workload: str, key: str) -> str:
        value = figure(workload, "abide", key)
        return MISSING if value is None else _number(value)

    def against(workload: str, key: str, unit: str, label: str, others: list[str]) -> str:
        """Compares with the lowest of the others, and says so if some of them are missing."""
        ours = figure(workload, label, key)
        theirs = {each: found for each in others if (found := figure(workload, each, key))}
        if ours is None:
            return MISSING
        if not theirs:
            return f"{_number(ours)} {unit}, with nothing to compare"
        best = min(theirs, key=theirs.__getitem__)
        name = Peer.of(best.removesuffix("@far")).title
        text = f"{ours / theirs[best]:.3g}: {_number(ours)} {unit}"
        text += f" against {_number(theirs[best])} ({name})"
        if len(theirs) < len(others):
            text += f", with only {len(theirs)} of {len(others)} peers measured"
        return text

    def added(kind: str, label: str) -> str:
        far_peers = [f"{peer}@far" for peer in TUNED_PEERS]
        return against("slow_model", f"{kind}_added_ms", "ms", label, far_peers)

    def streamed(loop: str) -> str:
        return against("streamed_reads", "run_ms", "ms", "abide", [loop])

    def bill(workload: str, others: list[str]) -> str:
        return against(f"bill_{workload}", "cents", "cents", "abide", others)

    server_far, all_far = FAR_ABIDE
    step = against("timings", "wall_ms", "ms", "abide", ["langgraph_agent+tuned"])
    actions = alone("billed_read", "step_actions"), alone("billed_write", "step_actions")
    in_flight = alone("in_flight", "in_flight"), alone("in_flight", "peak_mb")
    task = against("computing", "task_us", "µs", "abide", ["abide+baseline"])
    idle = against("timings", "rss_idle_mb", "MB", "abide", TUNED_PEERS)
    half = "0.5 of the best peer's"
    lines = [
        ["time added to a read, with the server 25 ms away", half, added("read", server_far)],
        ["… to a write", half, added("write", server_far)],
        ["time added to a read, with every store that far too", "none", added("read", all_far)],
        ["… to a write", "none", added("write", all_far)],
        [
            "a run with four reads in each reply",
            "under 1 of a plain loop's",
            streamed("plain_loop"),
        ],
        ["… if that loop makes one call at a time", "under 1", streamed("plain_loop+serial")],
        ["a step with instant stand-ins", "0.75 of LangGraph's", step],
        ["billed actions for a step of 30 s: a read; a write", "3", "; ".join(actions)],
        ["model calls in flight; the worker's peak MB", "2,000; under 500", "; ".join(in_flight)],
        ["a task that only computes", "0.05 of a build with an activity for each", task],
        ["idle memory", "0.33 of the lowest peer's", idle],
    ]
    if any(row["workload"].startswith("http_") for row in rows):
        token = "; ".join(alone("http_tokens", key) for key in ("median_ms", "p99_ms"))
        streams = "; ".join(alone("http_streams", key) for key in ("added_mb", "added_cpu_pct"))
        lines += [
            ["ms from a token to an HTTP client: median; 99th percentile", "20", token],
            ["what 5,000 open streams add: MB; % of a core", "under 200; under 5", streams],
        ]
    if any(row["workload"].startswith("bill_") for row in rows):
        first = "; ".join(alone(f"bill_{model}", "first_pct") for model in ("claude", "gpt"))
        cheapest = "0.5 of the cheapest peer's"
        lines += [
            ["the first request, in % of the definitions: Claude; GPT", "15", first],
            ["the bill for 100 steps at Claude", cheapest, bill("claude", CLAUDE_PEERS)],
            ["… with the peers' caching switched on", "none", bill("claude", CACHING_PEERS)],
            ["… at GPT, which caches by itself", cheapest, bill("gpt", GPT_PEERS)],
            ["the bill for 3 steps at Claude", "1", bill("claude_3", ["abide+baseline"])],
            ["… at GPT", "1", bill("gpt_3", ["abide+baseline"])],
        ]
    return _markdown(["", "Target", "Measured"], lines)


def _table(rows: list[Json], workload: Workload) -> str:
    lines = []
    for label in dict.fromkeys([*workload.peers, *LABELS]):
        own = [row for row in rows if row["peer"] == label]
        own = [row for row in own if not row.keys().isdisjoint(workload.columns)]
        if own:
            cells = [_cell([row.get(key) for row in own]) for key in workload.columns]
            lines.append([Peer.of(label).title, *cells, str(len(own))])
    return _markdown(["", *workload.columns.values(), "Rounds"], lines)


def _markdown(headings: list[str], lines: Iterable[list[str]]) -> str:
    table = [headings, ["---"] * len(headings), *lines]
    return "\n".join(
        "|" + "".join(f" {cell} |" if cell else " |" for cell in line) for line in table
    )


def _cell(values: list[Any]) -> str:
    present = [value for value in values if value is not None]
    if not present:
        return ""
    if not all(isinstance(value, int | float) for value in present):
        texts = (" ".join(str(value).replace("|", "/").split())[:240] for value in present)
        return "; ".join(dict.fromkeys(texts))
    low, middle, high = (_number(pick(present)) for pick in (min, median, max))
    return middle if low == high else f"{middle} ({low} to {high})"


def _number(value: float) -> str:
    if isinstance(value, int) or value >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 1 else f"{value:.2f}"
