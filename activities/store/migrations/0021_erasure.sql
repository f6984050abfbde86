-- Content that a writer has stored or found, and has yet to refer to. An erasure has no grace period, and keeps this instead.
CREATE TABLE content_holds (
    holder TEXT NOT NULL, -- a session, a sandbox, or 'documents'
    digests BLOB NOT NULL, -- not text, so that a sweep does not count them as references
    held_until BIGINT NOT NULL
);
CREATE INDEX content_holds_by_age ON content_holds (held_until);

-- The request ids of erased runs, so that a repeated request starts nothing.
CREATE TABLE erased_requests (
    request_key TEXT PRIMARY KEY -- a keyed digest of the organisation and the id
) WITHOUT ROWID;

-- The writes of erased runs that may have taken effect without the model knowing. A channel's sender, or a caller with a
-- session key, comes back to a session of the same id.
CREATE TABLE erased_writes (
    lineage TEXT NOT NULL,
    tool TEXT NOT NULL,
    id TEXT NOT NULL,
    server TEXT NOT NULL,
    destination_digest TEXT NOT NULL,
    arguments_digest BLOB NOT NULL, -- not text, since it is also the digest of the content that had the arguments
    PRIMARY KEY (lineage, tool, id)
) WITHOUT ROWID;
