kind: McpServer
metadata: { name: shop }
spec:
  http: { url: "SHOP" }
  repeatable_tools: [lookup]
  pinned_tool_approvals:
    - { tool_name: charge, confirmed_by_end_user: true }
    - { tool_name: refund }
---
kind: Agent
metadata: { name: support }
spec:
  model: anthropic/claude-sonnet-4-6
  mcp_server_usages:
    - mcp_server_ref: shop
      tool_approval_overrides:
        - { tool_name: book, requires_approval: false }
  end_users:
    show_calls: [{ tool_name: "*", arguments: ["*"], result: true }]
