kind: McpServer
metadata:
  name: Café Shop 2.0
spec:
  description: 'no'
  stdio:
    command: shop
    args: ['--port', '8080', '1.10', 'on']
  repeatable_tools: [find]
---
kind: Agent
metadata:
  name: clerk
spec:
  instructions: |
    One.
    Two.
  mcp_server_usages:
    - mcp_server_ref: {slug: caf-shop-2-0}
  execution_config: {max_tool_rounds: 3, on_unknown_outcome: ask}
