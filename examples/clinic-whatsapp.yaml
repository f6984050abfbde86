# Puts the agent of clinic.yaml on WhatsApp. Fill in the values from your app at Meta, and see docs/channels.md for the webhook.
kind: Environment
metadata:
  name: whatsapp-app
spec:
  data:
    WHATSAPP_ACCESS_TOKEN: {is_secret: true, value: ""}
    WHATSAPP_APP_SECRET: {is_secret: true, value: ""}
    WHATSAPP_VERIFY_TOKEN: {is_secret: true, value: ""}
---
kind: AgentChannel
metadata:
  name: clinic-whatsapp
spec:
  agent_ref: receptionist
  enabled: true
  # For reminders, with send_channel_message.
  proactive_messaging_enabled: true
  # Only for them may the agent write to other people.
  staff: ["+919800000001"]
  app_ref: whatsapp-app
  whatsapp:
    phone_number_id: "100000000000001"
  run_config: {max_tool_rounds: 10}
