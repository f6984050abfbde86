-- The content that each sandbox may read: what it has uploaded, and what a worker has handed to it.
CREATE TABLE sandbox_blobs (
    sandbox TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    digest BLOB NOT NULL, -- not text, so that a sweep does not count it as a reference
    is_whole_tree BOOLEAN NOT NULL DEFAULT FALSE, -- it is a snapshot's folder, and the sandbox may read everything in it
    PRIMARY KEY (sandbox, digest)
) WITHOUT ROWID;
