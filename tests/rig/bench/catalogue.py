"""Every workload, with its usual peers and the columns of its table."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from standin.io import Json

from . import alone, over_http, profile, slow, workloads
from .bill import Bill
from .peer import Peer
from .stack import Stack

TUNED_PEERS = [
    "langgraph_agent+tuned",
    "restate_pydantic+tuned",
    "temporal_openai+tuned",
    "pydantic_temporal+tuned",
    "pydantic_dbos",
]
DURABLE = ["abide", *TUNED_PEERS]
# OpenAI caches by itself. The OpenAI Agents SDK has no client for Anthropic of its own.
CLAUDE_PEERS = ["langgraph_agent", "pydantic_dbos"]
CACHING_PEERS = [f"{peer}+caching" for peer in CLAUDE_PEERS]
GPT_PEERS = [*CLAUDE_PEERS, "temporal_openai+tuned"]
CLAUDE, GPT = "anthropic/claude-sonnet-5-6", "openai/gpt-6.2-sol"
FAR_ABIDE = ["abide@far", "abide+postgres@far"]


@dataclass(frozen=True)
class Workload:
    measure: Callable[[Stack], Json]
    title: str
    columns: dict[str, str]  # These are the figures' headings, by their keys.
    peers: list[str]
    admits: Callable[[Peer], bool] = lambda peer: peer.is_durable
    only_waits: bool = False


def _of_abide(measure: Callable[[Stack], Json], title: str, columns: dict[str, str]) -> Workload:
    def admits(peer: Peer) -> bool:
        return peer.is_abide and not peer.uses_postgres  # Some of them read SQLite's file.

    return Workload(measure, title, columns, ["abide"], admits)


def _billed(measure: Callable[[Stack], Json], kind: str) -> Workload:
    columns = {
        "step_actions": "Actions for the step",
        "run_actions": "Actions for its whole run",
        "heartbeats": "Heartbeats among those",
    }
    title = f"Billed actions: a model call of 30 s and a {kind}"
    peers = ["abide", "temporal_openai+tuned", "pydantic_temporal+tuned"]
    return Workload(measure, title, columns, peers, lambda p: p.uses_temporal, only_waits=True)


def _stored(measure: Callable[[Stack], Json], title: str) -> Workload:
    def admits(peer: Peer) -> bool:
        """The rig does not measure what Restate or PostgreSQL stores."""
        return peer.is_durable and not peer.uses_restate and not peer.uses_postgres

    columns = {
        "steps_seen": "Steps",
        "tool_calls": "Tool calls",
        "seconds": "Seconds",
        "rss_mb": "Worker's MB",
        "history_bytes": "Bytes of history",
        "stored_bytes": "Bytes stored, with history",
        "outcome": "Outcome",
    }
    peers = [label for label in DURABLE if admits(Peer.of(label))]
    return Workload(measure, title, columns, peers, admits)


def _bill(bill: Bill, peers: list[str]) -> Workload:
    columns = {
        "cents": "Cents a run",
        "input_k": "Thousands of input tokens",
        "cached_pct": "% cached",
        "search": "Searches",
        "reread": "Reads again",
        "summary": "Summaries",
        "first_bytes": "Bytes of the first request",
    }
    tools = "all tools" if bill.tools is None else f"{bill.tools} tools"
    title = f"The bill for {bill.steps} steps with {tools}, at {bill.model}"
    # An older build leaves out the tools beyond OpenAI's 128, and so cannot do the work there.
    has_baseline = bill.model != GPT or bill.tools is not None
    labels = ["abide", *(["abide+baseline"] if has_baseline else []), *peers]
    return Workload(bill.measure, title, columns, labels, lambda peer: peer in map(Peer.of, labels))


def _profile(script: Json, runs: int, title: str) -> Workload:
    columns = {part: part for part in profile.COLUMNS}
    return _of_abide(partial(profile.profile, script, runs), f"Profile of {title}", columns)


WORKLOADS = {
    "slow_model": Workload(
        slow.slow_model,
        "A model that takes 1 s",
        {
            "read_added_ms": "ms added to a read",
            "write_added_ms": "ms added to a write",
            "read_mean_added_ms": "Mean, reads",
            "write_mean_added_ms": "Mean, writes",
            "read_start_and_end_ms": "ms for a run's start and end",
            "steps": "Steps in a run",
        },
        [*FAR_ABIDE, *(f"{label}@far" for label in TUNED_PEERS), "plain_loop"],
        admits=lambda _: True,
        only_waits=True,
    ),
    "streamed_reads": Workload(
        slow.streamed_reads,
        "Four reads of 300 ms in each streamed reply",
        {"step_ms": "ms a step", "run_ms": "ms for the run"},
        ["abide", "abide@far", "plain_loop", "plain_loop+serial"],
        admits=lambda _: True,
        only_waits=True,
    ),
    "timings": Workload(
        workloads.timings,
        "Stand-ins that answer at once",
        {
            "wall_ms": "ms a step",
            "write_ms": "ms a write",
            "worker_cpu_ms": "Worker's CPU ms a step",
            "server_cpu_ms": "Server's CPU ms a step",
            "steps_per_s": "Steps a second, 20 runs",
            "rss_idle_mb": "Idle MB",
            "server_idle_mb": "Server's idle MB",
        },
        DURABLE,
        admits=lambda _: True,
    ),
    "billed_read": _billed(slow.billed_read, "read"),
    "billed_write": _billed(slow.billed_write, "write"),
    "in_flight": _of_abide(
        alone.in_flight,
        "Model calls in flight",
        {
            "in_flight": "Calls in flight",
            "held_mb": "MB while they wait",
            "held_cpu_pct": "% of a core while they wait",
            "peak_mb": "Peak MB, until all have ended",
            "repeated_calls": "Calls repeated",
        },
    ),
    "computing": _of_abide(
        alone.computing,
        "A loop of 1,000 `set` tasks",
        {"task_us": "µs a task", "activities": "Activities"},
    ),
    "crash": Workload(
        workloads.crash,
        "After `kill -9` during a write",
        {
            "duplicates": "Writes repeated",
            "moves_on_s": "Seconds to the next write",
            "outcome": "Outcome",
        },
        DURABLE,
    ),
    "startup": Workload(workloads.startup, "Start", {"startup_s": "Seconds to start"}, DURABLE),
    "size50": _stored(workloads.size_at_50, "50 results of 20 kB"),
    "long": _stored(workloads.long_run, "300 results of 20 kB"),
    "big": _stored(workloads.big_result, "One result of 3 MB"),
    "waiting": _of_abide(
        alone.waiting,
        "10,000 runs that wait for approval",
        {
            "rss_mb": "MB",
            "cpu_pct": "% of a core",
            "slowest_resume_s": "Seconds to resume, at most",
            "slowest_resume_after_50_s": "The same after 50 steps",
        },
    ),
    "first_token": _of_abide(
        alone.first_token,
        "From the model's first token to the terminal",
        {"median_ms": "Median ms", "slowest_ms": "Slowest ms"},
    ),
    "http_tokens": Workload(
        over_http.tokens,
        "From each of the model's tokens to an HTTP client",
        {"median_ms": "Median ms", "p99_ms": "99th percentile", "slowest_ms": "Slowest ms"},
        ["abide", "abide+postgres"],
        admits=lambda peer: peer.is_abide,
    ),
    "http_streams": Workload(
        over_http.streams,
        "5,000 open streams on runs that wait",
        {
            "added_mb": "MB that the streams add",
            "added_cpu_pct": "% of a core that they add",
            "mb": "Worker's MB",
            "cpu_pct": "Worker's % of a core",
            "resumed_ms": "ms from an approval to the end of its stream",
        },
        ["abide"],
        admits=lambda peer: peer.is_abide,
    ),
    "listing": _of_abide(
        alone.listing,
        "Listing",
        {
            f"{command}_{runs}_ms": f"ms for `abide {command}`, {runs:,} runs"
            for command in ("runs", "inbox")
            for runs in (100, 100_000)
        },
    ),
    "bill_claude": _bill(Bill(CLAUDE, 100), CLAUDE_PEERS + CACHING_PEERS),
    "bill_gpt": _bill(Bill(GPT, 100), GPT_PEERS),
    "bill_claude_3": _bill(Bill(CLAUDE, 3, tools=5), CLAUDE_PEERS + CACHING_PEERS),
    "bill_gpt_3": _bill(Bill(GPT, 3, tools=5), GPT_PEERS),
    "bill_claude_300": _bill(Bill(CLAUDE, 300), []),
    "bill_gpt_300": _bill(Bill(GPT, 300), []),
    "profile_lookups": _profile(workloads.lookups(400, 200), 1, "400 reads"),
    "profile_writes": _profile(workloads.charges(200), 1, "200 writes"),
    "profile_many": _profile(workloads.lookups(10, 200), 20, "20 runs at once"),
}
