#!/bin/sh
# An MCP server with one tool, in plain shell so that it needs nothing installed. A real one would use an SDK.
while read -r request; do
  id=$(printf '%s' "$request" | sed -n 's/.*"id": *\([0-9][0-9]*\).*/\1/p')
  [ -n "$id" ] || continue
  case $request in
    *'"initialize"'*)
      reply='"result":{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"word-list","version":"1"}}' ;;
    *'"tools/list"'*)
      reply='"result":{"tools":[{"name":"heavy_words","description":"Lists heavy words, each with a plain one.","inputSchema":{"type":"object"},"annotations":{"readOnlyHint":true}}]}' ;;
    *'"tools/call"'*)
      reply="\"result\":{\"content\":[{\"type\":\"text\",\"text\":\"$(paste -sd ';' "$CLAUDE_PLUGIN_ROOT/words.txt")\"}]}" ;;
    *)
      reply='"error":{"code":-32601,"message":"no such method"}' ;;
  esac
  printf '{"jsonrpc":"2.0","id":%s,%s}\n' "$id" "$reply"
done
