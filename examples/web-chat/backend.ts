// All that a product's backend has to do: say who the user is, and mint a token for them.

import { createHash, randomUUID } from "node:crypto";
import type { IncomingMessage, ServerResponse } from "node:http";

/** Stands in for your own sign-in. Each browser is one user. */
function signedInUser(request: IncomingMessage, response: ServerResponse): string {
  const secret = request.headers.cookie?.match(/(?:^|; )visitor=([\w-]+)/)?.[1] ?? randomUUID();
  response.setHeader("set-cookie", `visitor=${secret}; HttpOnly; SameSite=Strict; Path=/`);
  return `visitor-${createHash("sha256").update(secret).digest("hex").slice(0, 16)}`;
}

/** `backendToken` has the permission `end-users`, and never leaves the server. */
export function tokenHandler(abide: string, backendToken: string) {
  return async (request: IncomingMessage, response: ServerResponse) => {
    try {
      const minted = await fetch(`${abide}/v1/end-user-tokens`, {
        method: "POST",
        headers: { authorization: `Bearer ${backendToken}`, "content-type": "application/json" },
        body: JSON.stringify({ end_user: signedInUser(request, response), agents: ["support"] }),
      });
      if (!minted.ok) throw new Error(await minted.text());
      const { secret } = await minted.json();
      response.writeHead(200, { "content-type": "application/json", "cache-control": "no-store" });
      response.end(JSON.stringify({ abide, token: secret }));
    } catch (error) {
      console.error(`No token was minted: ${error}`);
      response.writeHead(502).end();
    }
  };
}
