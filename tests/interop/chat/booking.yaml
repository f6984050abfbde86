kind: McpServer
metadata: { name: shop }
spec:
  http: { url: "SHOP" }
  auth: { per_user: true }
  default_enabled_tools: [book]
---
kind: Agent
metadata: { name: support }
spec:
  model: script/script.yaml
  mcp_server_usages:
    - mcp_server_ref: shop
      tool_approval_overrides:
        - { tool_name: book, requires_approval: false }
  end_users:
    show_calls: [{ tool_name: book, result: true }]
