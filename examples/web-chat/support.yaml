# The agent of the web chat, and a toy shop that ships inside abide.
kind: McpServer
metadata:
  name: shop
spec:
  stdio: {command: abide, args: [demo-shop]}
  repeatable_tools: [find_order]
  default_enabled_tools: [find_order, refund]
  pinned_tool_approvals:
    # The customer confirms a refund. Without this setting, the chat would wait for staff.
    - {tool_name: refund, confirmed_by_end_user: true}
---
kind: Agent
metadata:
  name: support
spec:
  # Scripted, so that it needs no key. Try anthropic/claude-sonnet-5-6, openai/gpt-6.2-sol or ollama/qwen3.
  model: script/script.yaml
  instructions: You work for a shop. Look the order up, and refund it in full if it arrived damaged.
  mcp_server_usages:
    - mcp_server_ref: shop
      tool_approval_overrides:
        - {tool_name: find_order, requires_approval: false}
  end_users:
    show_calls:
      - {tool_name: find_order, arguments: [order]}
      - {tool_name: refund, arguments: [order, amount], result: true}
