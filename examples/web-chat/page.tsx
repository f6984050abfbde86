// The chat. It talks to abide directly, with a token that the backend has minted for this user.

import { useChat } from "@ai-sdk/react";
import { APICallError, DefaultChatTransport, generateId, lastAssistantMessageIsCompleteWithApprovalResponses } from "ai";
import type { UIMessage } from "ai";
import { useEffect } from "react";
import { createRoot } from "react-dom/client";
import { CallCard, QuestionCard, type Question } from "./cards.tsx";

type Status = { run: string; state: string; waitsForStaff: boolean };
type Message = UIMessage<Status, { question: Question }>;

async function fetchJson(url: string, init: RequestInit) {
  const response = await fetch(url, init);
  if (!response.ok) throw new Error(`${url} has answered ${response.status}`);
  return response.json();
}

/** The SDK's error for a refused request has abide's whole answer as its message. */
function messageOf(error: Error): string {
  try {
    return JSON.parse(error.message).message;
  } catch {
    return error.message;
  }
}

const mint = (): Promise<{ abide: string; token: string }> => fetchJson("/token", { method: "POST" });
let access = await mint();
let mintedAt = Date.now();

/** A token lasts an hour, so it is replaced after half of that. */
async function headers() {
  if (Date.now() - mintedAt > 30 * 60_000) {
    access = await mint();
    mintedAt = Date.now();
  }
  return { authorization: `Bearer ${access.token}` };
}

const api = `${access.abide}/v1/chat/support`;
const transport = new DefaultChatTransport<Message>({ api, headers });

function Chat({ id, stored }: { id: string; stored: Message[] }) {
  const { messages, status, error, sendMessage, regenerate, resumeStream, addToolApprovalResponse } = useChat<Message>({
    id,
    transport,
    messages: stored,
    // Nothing more can come while a call waits for the user.
    resume: !stored.at(-1)?.parts.some((part) => part.type === "dynamic-tool" && part.state === "approval-requested"),
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
  });
  const last = messages.at(-1);
  const state = last?.metadata?.state ?? "";
  const isLive = ["pending", "running", "waiting", "paused"].includes(state);
  const isRefused = APICallError.isInstance(error) && error.statusCode !== undefined && !error.isRetryable;
  const isCutOff = error !== undefined && !isRefused && state !== "failed" && state !== "terminated";

  // The run outlives the connection, and the worker too. A message that is sent again starts no second run.
  useEffect(() => {
    if (!isCutOff) return;
    const timer = setTimeout(() => (last?.role === "user" ? regenerate() : resumeStream()), 1000);
    return () => clearTimeout(timer);
  }, [error, isCutOff, last?.role, regenerate, resumeStream]);

  async function cancel() {
    await fetchJson(`${access.abide}/v1/runs/${last?.metadata?.run}/cancel`, { method: "POST", headers: await headers() });
    if (status === "ready") await resumeStream();
  }

  function show(part: Message["parts"][number], key: number) {
    if (part.type === "text") return <p key={key}>{part.text}</p>;
    if (part.type === "dynamic-tool") return <CallCard key={key} call={part} decide={addToolApprovalResponse} />;
    if (part.type !== "data-question") return null;
    const answer = (answer: object) => sendMessage(undefined, { body: { answers: [{ question: part.id, ...answer }] } });
    return <QuestionCard key={key} question={part.data} token={access.token} answer={answer} />;
  }

  return (
    <>
      <header>
        <h1>Support</h1>
        <a href="/">New chat</a>
      </header>
      <div role="log">
        {messages.map((message) => (
          <div key={message.id} className={message.role}>
            {message.parts.map(show)}
          </div>
        ))}
      </div>
      <p role="status">
        {isCutOff ? "Reconnecting…" : error && messageOf(error)}
        {!error && state === "failed" && "The agent could not finish."}
        {!error && last?.metadata?.waitsForStaff && "A member of staff has to look at this."}
      </p>
      <form className="composer" action={(form) => void sendMessage({ text: String(form.get("text")) })}>
        <input name="text" aria-label="Message" placeholder="Order 1042 arrived broken." autoComplete="off" required />
        {state === "failed" && <button type="button" onClick={() => regenerate()}>Try again</button>}
        {isLive && <button type="button" onClick={cancel}>Stop</button>}
        <button disabled={isLive || status === "submitted" || status === "streaming"}>Send</button>
      </form>
    </>
  );
}

// The chat's id is in the address, so a reload finds the conversation. Another user who opens it gets an empty chat.
if (!location.hash) history.replaceState(null, "", `#${generateId()}`);
const id = location.hash.slice(1);
const { messages } = await fetchJson(`${api}/${encodeURIComponent(id)}/messages`, { headers: await headers() });
createRoot(document.querySelector("main")!).render(<Chat id={id} stored={messages} />);
