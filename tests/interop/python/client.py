"""Starts a run and approves its call, with a client generated from proto/api."""

import json
import os
from pathlib import Path

import grpc
from abide.v1 import events_pb2, inbox_pb2, runs_pb2
from abide.v1.abide_pb2_grpc import AbideServiceStub

credentials = grpc.composite_channel_credentials(
    grpc.ssl_channel_credentials(Path(os.environ["ABIDE_CA"]).read_bytes()),
    grpc.access_token_call_credentials(os.environ["ABIDE_TOKEN"]),
)
address = os.environ["ABIDE_ADDRESS"].removeprefix("https://")
with grpc.secure_channel(address, credentials) as channel:
    abide = AbideServiceStub(channel)
    run = abide.StartRun(runs_pb2.StartRunRequest(name="clerk", message="Charge it.")).run
    for update in abide.WatchRun(events_pb2.WatchRunRequest(run=run.id, follow=True, view="tools")):
        if update.event.HasField("approval_requested"):
            assert update.event.approval_requested.call.tool == "charge"
        for approval in update.run.waiting.approvals:
            assert json.loads(approval.arguments.text) == {"n": 1}
            abide.Decide(inbox_pb2.DecideRequest(approval=approval.id, decision="approved"))
    print(abide.GetRun(runs_pb2.GetRunRequest(run=run.id)).run.state)
