-- A keyed digest of a call's place in a `try` and its request. A later attempt finds the call's result by it.
ALTER TABLE tasks ADD COLUMN write_key TEXT;
CREATE INDEX tasks_by_write_key ON tasks (run_id, write_key) WHERE write_key IS NOT NULL;

-- A keyed digest of a call's request alone. A later task finds an identical write of unknown outcome by it.
ALTER TABLE tasks ADD COLUMN request_key TEXT;
CREATE INDEX tasks_by_request_key ON tasks (request_key) WHERE request_key IS NOT NULL AND state <> 'completed';

-- The node of a `try` that has failed, at this task or inside it, and that a `then` may start again.
ALTER TABLE tasks ADD COLUMN failed_try BIGINT;
