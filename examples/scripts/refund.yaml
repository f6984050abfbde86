# The replies of the scripted model in ../refund.yaml, in order. A script does not read what the tools return.
replies:
  - text: Let me look at that order.
    calls:
      - {tool: find_order, arguments: {order: 1042}}
  - text: The teapot did arrive broken, so I will refund it.
    calls:
      - {tool: refund, arguments: {order: 1042, amount: 42}}
  - text: I will check the shop's record before I tell you that it is done.
    calls:
      - {tool: list_refunds, arguments: {order: 1042}}
  - text: Your $42 for order 1042 has been refunded. Sorry about the teapot!
