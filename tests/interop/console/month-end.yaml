document: { dsl: 1.0.0, namespace: books, name: month-end, version: 1.0.0 }
do:
  - check:
      fork:
        branches:
          - refunds: { call: agent, with: { agent: support, message: Check the refunds. } }
          - disputes: { call: agent, with: { agent: support, message: Check the disputes. } }
  - summary: { call: llm, with: { prompt: Sum up the month. } }
  - sign-off:
      call: human
      with:
        prompt: "Close the books for March?\n\n${ .text }"
        outcomes: [{ name: close, label: Close them }, { name: revise, then: summary }]
  - file: { set: { closed: true } }
