"""Starts a run and approves its call, with a client generated from proto/api."""

import os
from pathlib import Path

import grpc
from abide.v1 import abide_pb2 as api
from abide.v1.abide_pb2_grpc import AbideServiceStub

credentials = grpc.composite_channel_credentials(
    grpc.ssl_channel_credentials(Path(os.environ["ABIDE_CA"]).read_bytes()),
    grpc.access_token_call_credentials(os.environ["ABIDE_TOKEN"]),
)
address = os.environ["ABIDE_ADDRESS"].removeprefix("https://")
with grpc.secure_channel(address, credentials) as channel:
    abide = AbideServiceStub(channel)
    run = abide.StartRun(api.StartRunRequest(agent="clerk", message="Charge it.")).run
    for update in abide.WatchRun(api.WatchRunRequest(run=run.id, follow=True)):
        for approval in update.run.approvals:
            abide.Decide(api.DecideRequest(approval=approval.id, decision="approved"))
    print(abide.GetRun(api.GetRunRequest(run=run.id)).run.state)
