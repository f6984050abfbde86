// A tool call and a question, as the page shows them.

import type { ChatAddToolApproveResponseFunction, DynamicToolUIPart } from "ai";

export function CallCard({ call, decide }: { call: DynamicToolUIPart; decide: ChatAddToolApproveResponseFunction }) {
  return (
    <div className="card">
      <p>
        <code>{`${call.toolName} ${JSON.stringify(call.input)}`}</code>
      </p>
      {call.state === "approval-requested" && (
        <>
          <p>{call.approval.requestReason}</p>
          <button onClick={() => decide({ id: call.approval.id, approved: true })}>Confirm</button>
          <button onClick={() => decide({ id: call.approval.id, approved: false })}>Decline</button>
        </>
      )}
      {call.state === "output-available" && <p>{String(call.output) || "Done."}</p>}
      {call.state === "output-denied" && <p>Declined.</p>}
      {call.state === "output-error" && <p>That has not worked.</p>}
    </div>
  );
}

type Field = { type?: string; title?: string; enum?: string[] };

export type Question = {
  kind: "form" | "url" | "login";
  message: string;
  open: boolean;
  url?: string;
  schema?: { properties?: Record<string, Field> };
};

type QuestionProps = { question: Question; token: string; answer: (answer: object) => void };

export function QuestionCard({ question, token, answer }: QuestionProps) {
  if (!question.open) return <p className="card">{question.message}</p>;
  // Only abide's own login page gets the token. The run goes on by itself after the login.
  if (question.kind === "login") {
    return (
      <form className="card" method="post" action={question.url} target="_blank" rel="noopener">
        <p>{question.message}</p>
        <input type="hidden" name="token" value={token} />
        <button>Log in</button>
      </form>
    );
  }

  const fields = Object.entries(question.schema?.properties ?? {});
  function submit(form: FormData) {
    const content: Record<string, unknown> = {};
    for (const [name, { type }] of fields) {
      const typed = form.get(name);
      if (type === "boolean") content[name] = typed !== null;
      else if (typed) content[name] = type === "number" || type === "integer" ? Number(typed) : typed;
    }
    answer({ content });
  }
  return (
    <form className="card" action={submit}>
      <p>{question.message}</p>
      {question.url && <p><a href={question.url} target="_blank" rel="noreferrer">{question.url}</a></p>}
      {fields.map(([name, field]) => (
        <label key={name}>
          {field.title ?? name}{" "}
          {field.enum ? (
            <select name={name}>{field.enum.map((choice) => <option key={choice}>{choice}</option>)}</select>
          ) : (
            <input name={name} type={field.type === "boolean" ? "checkbox" : "text"} />
          )}
        </label>
      ))}
      <button>Answer</button>
      <button type="button" onClick={() => answer({ decline: true })}>Decline</button>
    </form>
  );
}
