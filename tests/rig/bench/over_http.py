"""The workloads in which a product's clients follow abide's runs over HTTP."""

import json
import re
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPResponse
from statistics import median
from urllib.parse import urlsplit

from standin.io import Json

from .abide import AbideWorker
from .alone import CHARGE, ready_abide
from .process import DEADLINE
from .stack import Stack

STREAMS = 5000
RUNS = 10
TOKENS_IN_A_RUN = 100


class Product:
    """A backend that gives each of its end users a token, and those users' requests."""

    def __init__(self, worker: AbideWorker) -> None:
        self._address = urlsplit(json.loads(worker.ask("status"))["http"]).netloc
        created = worker.ask("token", "create", "backend", "--permissions", "admin")
        self._secret: str = json.loads(created)["secret"]

    def token_of(self, end_user: str) -> str:
        body = {"end_user": end_user, "agents": ["rig"]}
        return str(self.post(self._secret, "/v1/end-user-tokens", body)["secret"])

    def start(self, token: str, script: Json) -> str:
        body = {"name": "rig", "message": json.dumps(script)}
        return str(self.post(token, "/v1/runs", body)["id"])

    def approve(self, approval: str) -> None:
        self.post(self._secret, f"/v1/approvals/{approval}/approve", {})

    def follow(self, token: str, run: str) -> tuple[socket.socket, HTTPResponse]:
        connection = HTTPConnection(self._address, timeout=120)
        connection.request("GET", f"/v1/runs/{run}/events", headers=_authorized(token))
        return connection.sock, connection.getresponse()

    def post(self, token: str, path: str, body: Json) -> Json:
        while True:
            DEADLINE.check()
            with closing(HTTPConnection(self._address, timeout=120)) as connection:
                connection.request("POST", path, json.dumps(body), _authorized(token))
                response = connection.getresponse()
                answer: Json = json.load(response)
            if response.status == 200:
                return answer
            if response.status != 429:
                raise RuntimeError(f"{path}: {answer}")
            time.sleep(0.1)


def tokens(stack: Stack) -> Json:
    """From the moment at which the model sends each piece of text, until a client has read it."""
    product = Product(ready_abide(stack))
    token = product.token_of("reader")
    delays = []
    for _ in range(RUNS):
        run = product.start(token, {"turns": [], "stamps": TOKENS_IN_A_RUN})
        connection, events = product.follow(token, run)
        with connection:
            for line in events:
                if line.startswith(b'data: {"delta"'):
                    now = time.time()
                    delays += [(now - float(at)) * 1000 for at in re.findall(rb"<(.+?)>", line)]
    # The last piece of a reply may come only with the stored message.
    if len(delays) < RUNS * (TOKENS_IN_A_RUN - 1):
        raise RuntimeError(f"only {len(delays)} pieces were streamed")
    delays.sort()
    p99 = delays[len(delays) * 99 // 100]
    return {"median_ms": median(delays), "p99_ms": p99, "slowest_ms": delays[-1]}


def streams(stack: Stack) -> Json:
    """Each end user has a token, a run that waits for staff, and a connection that follows it."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    worker = ready_abide(stack)
    worker.gate_charges()
    product = Product(worker)

    def start(number: int) -> tuple[str, str]:
        token = product.token_of(f"user-{number}")
        run = product.start(token, {"turns": [[CHARGE]]})
        connection, events = product.follow(token, run)
        with connection, events:
            _read_until(events, "waiting")
        return token, run

    with ThreadPoolExecutor(8) as users:
        runs = list(users.map(start, range(STREAMS)))
    without = _at_rest(worker)
    with ExitStack() as connections:
        for token, run in runs:
            connection, events = product.follow(token, run)
            connections.enter_context(connection)
            connections.enter_context(events)
            waiting = _read_until(events, "waiting")
        held = _at_rest(worker)
        began = time.monotonic()
        product.approve(waiting["waiting"]["approvals"][0]["id"])
        _read_until(events, "completed")
        resumed_ms = (time.monotonic() - began) * 1000
    return {
        **held,
        **{f"added_{key}": held[key] - without[key] for key in held},
        "resumed_ms": resumed_ms,
    }


def _authorized(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}


def _read_until(events: HTTPResponse, state: str) -> Json:
    for line in events:
        if line.startswith(b'data: {"run"'):
            run: Json = json.loads(line.removeprefix(b"data: "))["run"]
            if run["state"] == state:
                return run
    raise RuntimeError(f"the stream has ended before its run was {state}")


def _at_rest(worker: AbideWorker) -> Json:
    time.sleep(15)
    began, before = time.monotonic(), worker.cpu_ms()
    time.sleep(30)
    cpu_pct = (worker.cpu_ms() - before) / (time.monotonic() - began) / 10
    return {"mb": worker.rss_mb(), "cpu_pct": cpu_pct}
