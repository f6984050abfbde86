"""A team's own workflow, which calls an agent as its child."""

import asyncio
import os

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker


@workflow.defn
class Order:
    @workflow.run
    async def run(self, message: str) -> str:
        request = {"org": "default", "name": "clerk", "message": message}
        run = await workflow.execute_child_workflow("abide.Run", request, task_queue="abide")
        return f"{run['state']}: {run['output']}"


async def main() -> None:
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    async with Worker(client, task_queue="orders", workflows=[Order]):
        print(await client.execute_workflow(Order.run, "Hi.", id="order-1", task_queue="orders"))


if __name__ == "__main__":
    asyncio.run(main())
