-- A session is as old as its first run, and belongs to whoever started that.
CREATE INDEX first_runs_by_starter ON runs (org, created_by, created_at, id) WHERE turn = 1 AND parent_id IS NULL;
