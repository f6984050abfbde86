-- Each open wait, under each filter of the inbox that finds it. A worker that starts adds those that are missing.
CREATE TABLE inbox_index (
    org TEXT NOT NULL,
    key TEXT NOT NULL,
    position TEXT NOT NULL, -- sorts by when the wait began
    wait_id TEXT NOT NULL,
    kind TEXT NOT NULL,
    run_id TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    PRIMARY KEY (org, key, position)
) WITHOUT ROWID;
CREATE INDEX inbox_index_by_run ON inbox_index (run_id, wait_id);

-- The messages in Slack that show approvals. A row lasts until its message shows the decision.
CREATE TABLE approval_posts (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    approval_id TEXT NOT NULL REFERENCES approvals ON DELETE CASCADE,
    channel_id TEXT NOT NULL,
    conversation TEXT, -- this and ts are null until Slack has posted it
    ts TEXT,
    revision BIGINT NOT NULL DEFAULT 0, -- counts the approval's changes
    reminders BIGINT NOT NULL DEFAULT 0, -- that have yet to be sent
    failures BIGINT NOT NULL DEFAULT 0,
    has_warned BOOLEAN NOT NULL DEFAULT FALSE,
    due_at BIGINT -- null while the message is up to date
);
CREATE INDEX approval_posts_by_approval ON approval_posts (approval_id);
CREATE INDEX due_approval_posts ON approval_posts (channel_id, due_at, seq) WHERE due_at IS NOT NULL;
