-- A keyed digest of a call's place in a `try` and its request. A later attempt finds the call's result by it.
ALTER TABLE tasks ADD COLUMN write_key TEXT;
CREATE INDEX tasks_by_write_key ON tasks (run_id, write_key) WHERE write_key IS NOT NULL;
