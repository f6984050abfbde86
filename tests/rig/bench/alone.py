"""The workloads that only abide is put through."""

import json
import os
import pty
import select
import sqlite3
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

from standin.io import Json

from .abide import AbideWorker
from .process import DEADLINE, require, wait_for
from .stack import Stack
from .workloads import complete, lookups

CHARGE = {"tool": "charge", "args": {"n": 0, "hold_ms": 0}}
CALLS_IN_FLIGHT = 2000
PROMPT_BYTES = 4000
TASKS = 1000


def in_flight(stack: Stack) -> Json:
    """Starts runs whose model holds its reply back, and then lets all of the replies go at once."""
    worker = ready_abide(stack)
    complete(worker, "warm", lookups(1, 200))
    earlier = len(stack.requests.rows())

    def start(number: int) -> None:
        script = json.dumps({"turns": [], "held_as": number})
        worker.ask("run", "rig", script.ljust(PROMPT_BYTES, "."), "--detach")

    def held() -> int:
        return len({request["held_as"] for request in stack.requests.rows()[earlier:]})

    began = time.monotonic()
    try:
        with ThreadPoolExecutor(8) as commands:
            list(commands.map(start, range(CALLS_IN_FLIGHT)))
        # A worker that is full makes no further call.
        while (so_far := held()) < CALLS_IN_FLIGHT:
            if not wait_for(lambda: held() > so_far, 10, every=0.25):
                break
    finally:
        stack.figures |= {"in_flight": held(), "starting_s": time.monotonic() - began}
        stack.figures["held_mb"] = worker.rss_mb()

    began, before = time.monotonic(), worker.cpu_ms()
    time.sleep(5)
    stack.figures["held_cpu_pct"] = (worker.cpu_ms() - before) / (time.monotonic() - began) / 10
    stack.figures["held_mb"] = worker.rss_mb()

    def have_all_completed() -> bool:
        with closing(sqlite3.connect(f"{worker.env['ABIDE_HOME']}/abide.db")) as store:
            states = dict(store.execute("SELECT state, count(*) FROM runs GROUP BY state"))
        if "failed" in states:
            raise RuntimeError(f"runs have failed: {states}")
        return list(states) == ["completed"]

    began = time.monotonic()
    stack.release_held_replies()
    if not wait_for(have_all_completed, 600, every=0.5):
        raise TimeoutError("the runs did not complete in 600 s")
    return {
        "ending_s": time.monotonic() - began,
        "peak_mb": worker.peak_rss_mb(),
        "repeated_calls": len(stack.requests.rows()) - earlier - CALLS_IN_FLIGHT,
    }


def computing(stack: Stack) -> Json:
    """One run of a workflow that adds up numbers in a loop, with the run's start and end."""
    assert stack.temporal
    worker = ready_abide(stack)
    loop = {"for": {"in": "[range($workflow.input.count)]"}}
    add = {"add": {"set": "${ . + $item }"}}
    worker.apply(
        {
            "document": {"dsl": "1.0.0", "namespace": "rig", "name": "sum", "version": "1.0.0"},
            "do": [{"start": {"set": "${ 0 }"}}, {"sum": {**loop, "do": [add]}}],
        }
    )
    worker.ask("run", "sum", "--input", "count=3")
    before = stack.temporal.actions()
    began = time.monotonic()
    run = json.loads(worker.ask("run", "sum", "--input", f"count={TASKS}"))
    seconds = time.monotonic() - began
    if run["output"] != sum(range(TASKS)):
        raise RuntimeError(f"unexpected output: {run['output']}")
    actions = stack.temporal.actions() - before
    return {
        "task_us": seconds * 1e6 / TASKS,
        "activities": actions["command_ScheduleActivityTask"],
        "actions": dict(actions),
    }


def waiting(stack: Stack) -> Json:
    """10,000 runs that wait for an approval, 200 of them after 50 steps."""
    worker = ready_abide(stack)
    worker.gate_charges()
    reads = [[{"tool": "lookup", "args": {"n": n, "size": 200}}] for n in range(50)]
    scripts = [{"turns": [*(reads if n % 50 == 0 else []), [CHARGE]]} for n in range(10_000)]
    with ThreadPoolExecutor(8) as commands:
        runs = list(commands.map(lambda script: _until_it_waits(worker, script), scripts))
    time.sleep(15)
    began, before = time.monotonic(), worker.cpu_ms()
    time.sleep(60)
    result: Json = {
        "rss_mb": worker.rss_mb(),
        "cpu_pct": (worker.cpu_ms() - before) / (time.monotonic() - began) / 10,
    }

    def resume_s(run: Json) -> float:
        """From the start of `abide approve` to the charge's arrival."""
        charged, approved = len(stack.journal.rows()), time.time()
        worker.ask("approve", run["waiting"]["approvals"][0]["id"])
        return float(require("it", lambda: stack.journal.rows()[charged:], 30)[0]["t"] - approved)

    # The oldest, which no cache holds.
    result["slowest_resume_s"] = max(map(resume_s, runs[1:11]))
    result["slowest_resume_after_50_s"] = max(map(resume_s, runs[:500:50]))
    return result


def first_token(stack: Stack) -> Json:
    """From the model's first piece of text to the terminal of `abide run`, over 20 runs."""
    worker = ready_abide(stack)
    delays = []
    for _ in range(20):
        terminal, inside = pty.openpty()
        argv = [worker.binary, "run", "rig", json.dumps({"turns": [], "drip_ms": 300})]
        with subprocess.Popen(argv, env=worker.env, stdin=inside, stdout=inside, stderr=inside):
            shown = b""
            while not shown.rstrip().endswith(b"do"):
                if not select.select([terminal], [], [], 30)[0]:
                    raise RuntimeError(f"the first piece did not come by itself: {shown!r}")
                shown += os.read(terminal, 4096)
            seen = time.time()
        delays.append((seen - stack.requests.rows()[-1]["t"]) * 1000)
        os.close(inside)
        os.close(terminal)
    return {"median_ms": median(delays), "slowest_ms": max(delays)}


def listing(stack: Stack) -> Json:
    """`runs` and `inbox` with 100 runs, of which 10 wait, and with copies that make it 100,000."""
    worker = ready_abide(stack)
    worker.gate_charges()
    for n in range(100):
        run = _until_it_waits(worker, {"turns": [[CHARGE]]})
        if n < 90:
            worker.ask("approve", run["waiting"]["approvals"][0]["id"])
            worker.ask("wait", run["id"])
            ended = run["id"]

    def command_ms(command: str) -> float:
        began = time.monotonic()
        worker.ask(command)
        return (time.monotonic() - began) * 1000

    def timed(stored: int) -> Json:
        time.sleep(2)
        return {f"{c}_{stored}_ms": median(map(command_ms, [c] * 41)) for c in ("runs", "inbox")}

    few = timed(100)
    with closing(sqlite3.connect(f"{worker.env['ABIDE_HOME']}/abide.db")) as store, store:
        _copy(store, ended, 99_900)
    return few | timed(100_000)


def ready_abide(stack: Stack) -> AbideWorker:
    worker = stack.worker("main")
    assert isinstance(worker, AbideWorker)
    worker.wait_ready()
    return worker


def _until_it_waits(worker: AbideWorker, script: Json) -> Json:
    DEADLINE.check()
    argv = [worker.binary, "run", "rig", json.dumps(script), "--json"]
    ran = subprocess.run(argv, env=worker.env, stdin=subprocess.DEVNULL, capture_output=True)
    run: Json = json.loads(ran.stdout)
    if run.get("state") != "waiting":
        raise RuntimeError(f"unexpected outcome: {run}")
    return run


def _copy(store: sqlite3.Connection, run: str, count: int) -> None:
    """With its session, steps, calls, approval, write and events, under new ids."""
    (session,) = store.execute("SELECT session_id FROM runs WHERE id = ?", [run]).fetchone()
    (approval,) = store.execute("SELECT id FROM approvals WHERE run_id = ?", [run]).fetchone()
    owners = {"sessions": "id", "runs": "id"}
    owners |= dict.fromkeys(["steps", "calls", "approvals", "operations", "events"], "run_id")
    rows = {
        table: store.execute(
            f"SELECT * FROM {table} WHERE {owner} IN (?, ?)", [run, session]
        ).fetchall()
        for table, owner in owners.items()
    }
    keys = store.execute("SELECT request_id FROM runs WHERE id = ?", [run]).fetchone()
    keys += store.execute("SELECT id FROM operations WHERE run_id = ?", [run]).fetchone()
    for _ in range(count):
        fresh = {old: str(uuid.uuid4()) for old in (run, session, approval, *keys) if old}
        for table, own in rows.items():
            insert = f"INSERT INTO {table} VALUES ({', '.join('?' * len(own[0]))})"
            store.executemany(insert, [[fresh.get(cell, cell) for cell in row] for row in own])
