"""Starts a run, approves its call, and prints the conversation.

`abide_client` is what openapi-python-client generates.
"""

import os

from abide_client import AuthenticatedClient
from abide_client.api.approvals import approve
from abide_client.api.runs import get_run, start_run, watch_run
from abide_client.api.sessions import list_messages
from abide_client.models import StartRunBody

client = AuthenticatedClient(base_url=os.environ["ABIDE_HTTP"], token=os.environ["ABIDE_TOKEN"])

body = StartRunBody(name="clerk", message="Charge it.")
run = start_run.sync(client=client, body=body, idempotency_key="from-python")

with client.get_httpx_client().stream("GET", f"/v1/runs/{run.id}/events") as events:
    next(line for line in events.iter_lines() if '"approval_requested"' in line)

for approval in get_run.sync(run.id, client=client).waiting.approvals:
    print(approval.tool, approval.arguments)
    approve.sync(approval.id, client=client)

# This returns the text of the stream, which ends with the run.
watch_run.sync(run.id, client=client)

for message in list_messages.sync(run.session, client=client).messages:
    print(f"{message.role}: {message.text}")

error = get_run.sync("00000000", client=client)
print(error.status, error.code)
