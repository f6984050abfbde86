#!/usr/bin/env python3
"""A stand-in for the OpenAI and Anthropic APIs. Its script is in the first message."""

import argparse
import json
import re
import threading
import time
from functools import partial

from standin import anthropic_wire, openai_wire
from standin.io import STAMP, JsonLines, Response, json_response, serve
from standin.script import BadRequest, Counts, Reply, next_reply, verdicts

WIRES = {"/v1/chat/completions": openai_wire, "/v1/messages": anthropic_wire}
RELEASED = threading.Event()


def pauses(events: bytes, reply: Reply) -> list[tuple[int, float]]:
    """The stream pauses after each stamp, after its first piece of text, or before each call."""
    if reply.stamps:
        ends = [events.index(b"\n\n", stamp.end()) + 2 for stamp in re.finditer(STAMP, events)]
        # The first pause lets a client begin to follow. The others are uneven, like a model's.
        return [(0, 300), *((end, 1 + number * 7 % 23) for number, end in enumerate(ends))]
    if reply.drip_ms:
        return [(events.index(b"\n\n", events.index(b'"do"')) + 2, reply.drip_ms)]
    if not reply.ms_per_call:
        return []
    ids = (events.index(call.id.encode()) for call in reply.calls)
    return [(events.rindex(b"\n\n", 0, offset) + 2, reply.ms_per_call) for offset in ids]


def answer(log: JsonLines, trace: JsonLines, path: str, body: bytes) -> Response:
    arrived = time.time()
    if path == "/release":
        RELEASED.set()
        return Response(200)
    wire = WIRES.get(path)
    if wire is None:
        return json_response(404, openai_wire.error(f"no such path: {path}"))
    try:
        request = json.loads(body)
        log.append(request)
        if not request.get("model"):
            raise BadRequest("model is required")
        conversation = wire.parse(request)
        if reply := verdicts(conversation):
            counts = Counts(0, reply.output_tokens)
            return Response(200, wire.stream(request, reply, counts).encode(), "text/event-stream")
        reply = next_reply(conversation)
    except BadRequest as error:
        return json_response(400, wire.error(str(error)))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        return json_response(400, wire.error(f"malformed request or script: {error!r}"))

    last = conversation.results[-1] if conversation.results else ""
    trace.append(
        {
            "t": arrived,
            "results": len(conversation.results),
            "held_as": reply.held_as,
            "request_bytes": len(body),
            "last_result_chars": len(last),
            "last_result_head": last[:160],
        }
    )
    if reply.held_as is not None:
        RELEASED.wait()
    if reply.delay_ms:
        time.sleep(reply.delay_ms / 1000)
    counts = Counts(len(body) // 4, reply.output_tokens)
    if request.get("stream"):
        events = wire.stream(request, reply, counts).encode()
        return Response(200, events, "text/event-stream", pauses(events, reply))
    if reply.ms_per_call:
        time.sleep(reply.ms_per_call * len(reply.calls) / 1000)
    return json_response(200, wire.whole(request, reply, counts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--log", help="append each request body as a JSON line")
    parser.add_argument("--trace", help="append a short JSON line per accepted request")
    args = parser.parse_args()
    serve(args.port, partial(answer, JsonLines(args.log), JsonLines(args.trace)))


if __name__ == "__main__":
    main()
