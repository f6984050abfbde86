-- A user's own login is a row whose `server` is the slug, " for " and the user's name. So are their verdicts.
ALTER TABLE logins ADD COLUMN user_name TEXT;
ALTER TABLE logins ADD COLUMN logged_in_at BIGINT;
CREATE INDEX logins_by_user ON logins (org, user_name, server) WHERE user_name IS NOT NULL;

-- The logins that wait for a browser. A person has at most one for each server.
CREATE TABLE pending_logins (
    id TEXT PRIMARY KEY, -- a keyed digest of OAuth's `state`
    org TEXT NOT NULL,
    begun_by TEXT NOT NULL,
    server TEXT NOT NULL,
    sealed BLOB NOT NULL,
    expires_at BIGINT NOT NULL,
    UNIQUE (org, begun_by, server)
);

-- The user whose own logins the run uses.
ALTER TABLE runs ADD COLUMN login_user TEXT;

-- The login that a task has waited for before it had a call. Several tasks may wait for the same one.
ALTER TABLE tasks ADD COLUMN login_question_id TEXT;
