// Drives one official chat client for `mod.rs`. It runs in the folder where the clients are installed.
// A line on stdin is `[command, ...arguments]`, and its answer `{value}` or `{error}`.

import { createRequire } from "node:module";
import readline from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

const load = createRequire(`${process.cwd()}/`);

/** The class that `useChat` wraps, with the default transport. */
async function aiSdk(base, headers, id) {
  const ai = load("ai");
  const api = `${base}/v1/chat/support`;
  const { messages } = await (await fetch(`${api}/${id}/messages`, { headers })).json();
  const state = {
    status: "ready",
    messages: messages.length > 0 ? await ai.validateUIMessages({ messages }) : [],
    pushMessage: (message) => state.messages.push(structuredClone(message)),
    popMessage: () => state.messages.pop(),
    replaceMessage: (index, message) => (state.messages[index] = structuredClone(message)),
    snapshot: (thing) => structuredClone(thing),
  };
  let requestFinished;
  const chat = new (class extends ai.AbstractChat {})({
    id,
    state,
    transport: new ai.DefaultChatTransport({ api, headers }),
    sendAutomaticallyWhen: ai.lastAssistantMessageIsCompleteWithApprovalResponses,
    onFinish: () => requestFinished?.(),
  });
  const parts = () => chat.lastMessage?.parts ?? [];
  const approvals = () => parts().filter((part) => part.state === "approval-requested");
  const questions = () => parts().filter((part) => part.type === "data-question" && part.data.open);
  function linesOf(role, part) {
    if (part.type === "text") return [`${role}: ${part.text}`];
    if (part.type === "steering-message") return [`user: ${part.parts[0].text}`];
    if (part.type !== "dynamic-tool") return [];
    const result = part.state === "output-denied" ? "rejected" : part.output;
    return [`${part.toolName} ${JSON.stringify(part.input)}${result === undefined ? "" : ` -> ${result}`}`];
  }
  return {
    say: (text) => chat.sendMessage({ text }),
    reconnect: () => chat.resumeStream(),
    regenerate: () => chat.regenerate(),
    async decide(approved) {
      const finished = new Promise((resolve) => (requestFinished = resolve));
      await chat.addToolApprovalResponse({ id: approvals()[0].approval.id, approved });
      await finished;
    },
    answer: (content) => chat.sendMessage(undefined, { body: { answers: [{ question: questions()[0].id, content }] } }),
    forge() {
      approvals().forEach((part) => (part.input = { n: 666 }));
    },
    view: () => ({
      lines: chat.messages.flatMap(({ role, parts }) => parts.flatMap((part) => linesOf(role, part))),
      asks: [...approvals().map(() => "approval"), ...questions().map((part) => part.data.message)],
      waitsForStaff: chat.lastMessage?.metadata?.waitsForStaff ?? false,
      error: chat.error?.message,
    }),
    link: () => questions()[0].data.url,
  };
}

function agUi(base, headers, threadId) {
  const agent = new (load("@ag-ui/client").HttpAgent)({ url: `${base}/v1/ag-ui/support`, headers, threadId });
  let status, error;
  agent.subscribe({
    onCustomEvent: ({ event }) => void (status = event.value),
    onRunErrorEvent: ({ event }) => void (error = event.message),
  });
  function run(parameters) {
    error = undefined;
    return agent.runAgent(parameters).catch((failure) => (error = failure.message));
  }
  const resolve = (payload) => run({ resume: [{ interruptId: agent.pendingInterrupts[0].id, status: "resolved", payload }] });
  function lineOfCall(call) {
    const message = agent.messages.find((message) => message.toolCallId === call.id);
    const result = message?.metadata?.outcome === "rejected" ? "rejected" : message?.content;
    return `${call.function.name} ${call.function.arguments}${result === undefined ? "" : ` -> ${result}`}`;
  }
  const linesOf = ({ role, content, toolCalls = [] }) =>
    role === "tool" ? [] : [...(content ? [`${role}: ${content}`] : []), ...toolCalls.map(lineOfCall)];
  return {
    say(content) {
      agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
      return run();
    },
    // The client keeps its interrupts until a run finishes, and refuses to run without a response to each.
    reconnect: () => run({ resume: agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, status: "cancelled" })) }),
    decide: (approved) => resolve({ approved }),
    answer: resolve,
    link: () => agent.pendingInterrupts[0].metadata.url,
    forge() {
      const [call] = agent.messages.at(-1).toolCalls;
      call.function.arguments = '{"n":666}';
      agent.addMessage({ id: "forged", role: "tool", toolCallId: call.id, content: '{"n":666}' });
    },
    view: () => ({
      lines: agent.messages.flatMap(linesOf),
      asks: agent.pendingInterrupts.map(({ reason, message }) => (["tool_call", "confirmation"].includes(reason) ? "approval" : message)),
      waitsForStaff: status?.waitsForStaff ?? false,
      error,
    }),
  };
}

// The AG-UI client only warns of an event that it has to drop or repair.
const warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));
console.error = () => {};

let client, request;
const commands = {
  async load(base, token, id) {
    client = await { "ai-sdk": aiSdk, "ag-ui": agUi }[process.argv[2]](base, { authorization: `Bearer ${token}` }, id);
    request = client.reconnect();
  },
  begin: (action, argument) => void (request = client[action](argument)),
  link: () => client.link(),
  async sees(text) {
    const deadline = Date.now() + 20_000;
    while (!JSON.stringify(client.view()).includes(text)) {
      if (Date.now() > deadline) throw new Error("it never came");
      await sleep(10);
    }
  },
  async settled() {
    await Promise.race([request, sleep(20_000, null, { ref: false }).then(() => Promise.reject(new Error("no end")))]);
    if (warnings.length > 0) throw new Error(warnings.join("\n"));
    return client.view();
  },
};
for await (const line of readline.createInterface({ input: process.stdin })) {
  const [command, ...values] = JSON.parse(line);
  try {
    console.log(JSON.stringify({ value: await commands[command](...values) }));
  } catch (error) {
    console.log(JSON.stringify({ error: `${error.stack}\n${JSON.stringify(client?.view())}` }));
  }
}
process.exit();
