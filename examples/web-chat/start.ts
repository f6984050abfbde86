// Starts abide in a temporary home, and serves the page and its backend on loopback. Ctrl-C removes it all.

import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { copyFileSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { build } from "esbuild";
import { tokenHandler } from "./backend.ts";

function abide(...args: string[]): string {
  return execFileSync("abide", args, { encoding: "utf8", stdio: ["ignore", "pipe", "inherit"] });
}

try {
  abide("--version");
} catch {
  console.error("This example needs `abide` on the PATH.");
  process.exit(1);
}

// These could name a cluster, which the example must not touch.
for (const name of Object.keys(process.env)) {
  if (/^(ABIDE|TEMPORAL)_/.test(name) && name !== "ABIDE_TEMPORAL_BIN") delete process.env[name];
}
const home = mkdtempSync(join(tmpdir(), "abide-web-chat-"));
process.env.ABIDE_HOME = home;
process.on("exit", () => {
  abide("down");
  rmSync(home, { recursive: true });
});
for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"]) process.on(signal, () => process.exit());

const server = createServer().listen(Number(process.env.PORT ?? 0), "127.0.0.1");
await once(server, "listening");
const origin = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;

// The browser talks to abide directly, so abide has to know the page's origin.
writeFileSync(join(home, "config.toml"), `[http]\ncors_origins = ["${origin}"]\n`);
// The toy shop keeps its refunds beside its document.
for (const file of ["support.yaml", "script.yaml"]) copyFileSync(file, join(home, file));
abide("up");
abide("apply", "-f", join(home, "support.yaml"));
const { http } = JSON.parse(abide("status", "--json"));
const { secret } = JSON.parse(abide("token", "create", "web-chat", "--permissions", "end-users", "--json"));

const mintToken = tokenHandler(http, secret);
const { outputFiles } = await build({ entryPoints: ["page.tsx"], bundle: true, minify: true, format: "esm", write: false });
server.on("request", (request, response) => {
  if (request.method === "POST" && request.url === "/token") void mintToken(request, response);
  else if (request.url === "/") response.writeHead(200, { "content-type": "text/html" }).end(readFileSync("index.html"));
  else if (request.url === "/page.js") response.writeHead(200, { "content-type": "text/javascript" }).end(outputFiles[0].text);
  else response.writeHead(404).end();
});
console.error(`The chat is at ${origin}, and abide's home is ${home}`);
console.error(`To see what staff see: ABIDE_HOME=${home} abide console`);
