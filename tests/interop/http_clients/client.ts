// Starts a run, approves its call while it follows the run's events, and prints the conversation.
// `./abide` is what @hey-api/openapi-ts generates.
import { approve, getRun, listMessages, startRun, watchRun } from "./abide";
import { client } from "./abide/client.gen";

declare const process: { env: Record<string, string> };

client.setConfig({ baseUrl: process.env.ABIDE_HTTP, auth: process.env.ABIDE_TOKEN });

async function main() {
  const { data: run } = await startRun({
    body: { name: "clerk", message: "Charge it." },
    headers: { "Idempotency-Key": "from-typescript" },
    throwOnError: true,
  });

  const { stream } = await watchRun({ path: { run: run.id } });
  let streamed = "";
  for await (const update of stream) {
    if (typeof update === "string") continue;
    streamed += update.delta?.text ?? "";
    for (const approval of update.run?.waiting?.approvals ?? []) {
      await approve({ path: { approval: approval.id }, throwOnError: true });
    }
  }
  console.log(`streamed: ${streamed}`);

  const { data: page } = await listMessages({ path: { session: run.session }, throwOnError: true });
  for (const message of page.messages) console.log(`${message.role}: ${message.text}`);

  const { error } = await getRun({ path: { run: "00000000" } });
  console.log(error?.status, error?.code);
}

main();
