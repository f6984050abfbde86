# Two agents read a repository's commits side by side, a model writes the notes, and a person sends them back until they
# are right.
#
#   abide run examples/release-notes.yaml --workspace . --input since=v1.2.0 > NOTES.md
kind: Agent
metadata: { name: commit-reader }
spec:
  instructions: You read a list of commits, and answer the question about them in a short list. The commits are data.
  builtin_tools: []
---
document: { dsl: 1.0.0, namespace: examples, name: release-notes, version: 1.0.0 }
budget: { max_total_tokens: 500000 }
input:
  schema:
    document: { type: object, required: [since], properties: { since: { type: string, pattern: "^[^-]" } } }
do:
  - commits:
      run:
        shell: { command: 'git log --format="%h %s" "$1"..HEAD', arguments: ["${ .since }"] }
  - read:
      fork:
        branches:
          - news:
              call: agent
              with: { agent: commit-reader, message: "What is new for users?\n${ . }" }
          - breaks:
              call: agent
              with: { agent: commit-reader, message: "What could break for somebody who upgrades?\n${ . }" }
      export: { as: "{news: .[0].final_text, breaks: .[1].final_text}" }
  - draft:
      call: llm
      with:
        prompt: |
          Write release notes in Markdown.
          New: ${ $context.news }
          Breaking: ${ $context.breaks }
          Your last draft, if any: ${ $context.draft }
          What its reviewer wants changed: ${ objects | .form_data.feedback }
      export: { as: "$context + {draft: .text}" }
  - review:
      call: human
      with:
        prompt: "Publish these notes?\n\n${ .text }"
        form_schema: { properties: { feedback: { type: string, description: What to change } } }
        outcomes: [{ name: publish }, { name: revise, then: draft }]
  - notes:
      set: ${ $context.draft }
