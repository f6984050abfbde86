-- The phone numbers and user ids of WhatsApp senders. A row outlives its sender's sessions, since records and roles do.
CREATE TABLE sender_addresses (
    org TEXT NOT NULL,
    address TEXT NOT NULL,
    sender TEXT NOT NULL, -- the name under which the sender's sessions and records are stored
    account TEXT, -- for a user id, the business account that reported it
    is_current BOOLEAN NOT NULL,
    observed_at BIGINT NOT NULL,
    PRIMARY KEY (org, address)
);
CREATE INDEX addresses_by_sender ON sender_addresses (org, sender);

-- Messages that WhatsApp has accepted. It can still report that it has not sent one, which is then queued again.
CREATE TABLE accepted_messages (
    run_id TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    provider_id TEXT NOT NULL,
    attempt_id TEXT NOT NULL, -- the delivery or the operation that sent it
    channel TEXT NOT NULL,
    recipient TEXT NOT NULL,
    is_answer BOOLEAN NOT NULL,
    content TEXT NOT NULL, -- as in deliveries, for this one message
    refusals BIGINT NOT NULL,
    written_at BIGINT NOT NULL,
    has_failed BOOLEAN NOT NULL DEFAULT FALSE,
    PRIMARY KEY (run_id, provider_id)
);
