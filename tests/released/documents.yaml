kind: Environment
metadata: {name: live}
spec:
  data: {SHOP_KEY: {value: s3cr3t-of-the-shop, is_secret: true}, REGION: north}
---
kind: McpServer
metadata: {name: shop}
spec:
  stdio: {command: shop-tools}
  env: {SHOP_KEY: {is_secret: true, optional: true}}
  repeatable_tools: [lookup, whoami]
  pinned_tool_approvals: [{tool_name: charge, message: "Charge {{args.n}}", when: ".n > 0"}]
---
kind: Skill
metadata: {name: house-style}
spec: {description: How we write., instructions: Write short sentences.}
---
kind: Agent
metadata: {name: clerk, labels: {team: sales}}
spec:
  model: openai/stand-in
  instructions: Mind the shop.
  builtin_tools: [ask_user, task, sessions]
  notify: {command: ["true"]}
  mcp_server_usages:
    - mcp_server_ref: shop
      tool_approval_overrides: [{tool_name: lookup, requires_approval: false}]
  sub_agents:
    - {name: cashier, description: Takes money., instructions: Charge., mcp_access: [{mcp_server: shop}]}
---
kind: Agent
metadata: {name: coder}
spec:
  model: openai/stand-in
  instructions: Write files.
  skill_refs: [house-style]
  workspace: {allowed_commands: [echo]}
---
kind: Schedule
metadata: {name: new-year}
spec: {target: coder, message: Greet., cron: "0 0 1 1 *", timezone: Europe/Berlin}
---
document: {dsl: 1.0.0, namespace: shop, name: later, version: 1.0.0}
do:
  - rest: {wait: {seconds: 10}}
  - fetch: {call: mcp, with: {server: shop, method: tools/call, parameters: {name: lookup, arguments: {n: 7}}}}
---
document: {dsl: 1.0.0, namespace: shop, name: delegate, version: 1.0.0}
do:
  - ask: {call: agent, with: {agent: clerk, message: '[["charge", {"n": 4}]]'}}
---
document: {dsl: 1.0.0, namespace: shop, name: confirm, version: 1.0.0}
do:
  - ask: {call: human, with: {prompt: "Go on?"}}
  - hear: {listen: {to: {one: {with: {type: order.paid}}}}}
