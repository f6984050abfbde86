-- The three lists and the metadata are JSON.
ALTER TABLE tokens ADD COLUMN group_names TEXT NOT NULL DEFAULT '[]';
ALTER TABLE tokens ADD COLUMN agents TEXT NOT NULL DEFAULT '[]';
ALTER TABLE tokens ADD COLUMN environments TEXT NOT NULL DEFAULT '[]';
ALTER TABLE tokens ADD COLUMN metadata TEXT NOT NULL DEFAULT '{}';
ALTER TABLE tokens ADD COLUMN budget TEXT;
ALTER TABLE tokens ADD COLUMN end_user BOOLEAN NOT NULL DEFAULT FALSE;
-- For an end user's token, the id of the token that made it.
ALTER TABLE tokens ADD COLUMN made_with TEXT;
CREATE INDEX tokens_by_age ON tokens (org, created_at, id);
CREATE INDEX staff_tokens_by_person ON tokens (org, person) WHERE NOT end_user;
CREATE INDEX staff_tokens_by_email ON tokens (org, email) WHERE NOT end_user;
CREATE INDEX end_user_tokens_by_expiry ON tokens (expires_at) WHERE end_user;
CREATE INDEX audited_end_user_tokens ON audit (org, who, at) WHERE action = 'CreateEndUserToken';

-- `run` has controlled anybody's runs so far, and the tokens that have it keep that.
UPDATE tokens SET permissions = replace(permissions, '"run"', '"run","control-others"');
UPDATE sign_ins SET permissions = replace(permissions, '"run"', '"run","control-others"');

-- The requesters of a tree of runs, besides whoever started its root.
CREATE TABLE steerers (
    root_id TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    person TEXT NOT NULL,
    PRIMARY KEY (root_id, person)
);
-- The event is {"type":"steered","by":"NAME"}.
INSERT INTO steerers
SELECT DISTINCT r.root_id, replace(replace(substr(e.kind, 25, length(e.kind) - 26), '\"', '"'), '\\', '\')
FROM events e JOIN runs r ON r.id = e.run_id WHERE e.kind LIKE '{"type":"steered","by":%';
