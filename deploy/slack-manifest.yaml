# The Slack app for an AgentChannel. See docs/channels.md.
# Change the two names and the two addresses, and paste this at https://api.slack.com/apps, under "From a manifest".
display_information:
  name: Receptionist
features:
  app_home:
    # Without these two, nobody can write a direct message to the app.
    messages_tab_enabled: true
    messages_tab_read_only_enabled: false
  bot_user:
    display_name: receptionist
oauth_config:
  scopes:
    bot: ["app_mentions:read", "chat:write", "files:read", "im:history"]
settings:
  event_subscriptions:
    request_url: https://YOUR-HOST/channels/default/NAME
    bot_events: [app_mention, message.im]
  # Clicks on approvals' buttons go to the same address.
  interactivity:
    is_enabled: true
    request_url: https://YOUR-HOST/channels/default/NAME
  # abide takes events by webhook, and does not renew a token.
  socket_mode_enabled: false
  token_rotation_enabled: false
