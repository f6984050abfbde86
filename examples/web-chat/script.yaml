# The replies of the scripted model in support.yaml, in order. A script reads neither the user nor the tools.
replies:
  - text: Let me look at order 1042.
    calls:
      - {tool: find_order, arguments: {order: 1042}}
  - text: The teapot did arrive broken. Shall I refund it?
    calls:
      - {tool: refund, arguments: {order: 1042, amount: 42}}
  - text: That is settled, as you have decided. Sorry about the teapot!
  - text: I am only a script, and this is my last line. Begin a new chat, or name a real model in support.yaml.
