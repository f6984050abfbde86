-- Set if the change set was captured after this life of its run had ended. It counts only until the run is recovered.
ALTER TABLE change_sets ADD COLUMN late_life BIGINT;
-- Files were decided after the run had ended, and that has not been carried out yet.
ALTER TABLE change_sets ADD COLUMN decided_late BOOLEAN NOT NULL DEFAULT FALSE;
CREATE INDEX change_sets_decided_late ON change_sets (run_id) WHERE decided_late;

-- What a rejection has overwritten or removed, so that a person can get it back.
CREATE TABLE overwritten_files (
    run_id TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    content TEXT NOT NULL, -- a list of paths, each with its version
    kept_until BIGINT NOT NULL, -- no sweep removes the run before then
    PRIMARY KEY (run_id, content)
);
