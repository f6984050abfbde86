-- The rules of an approval or of a task's question that say who may approve, and the approvals so far.
CREATE TABLE approval_tallies (
    wait_id TEXT PRIMARY KEY,
    run_id TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    tally TEXT, -- null until a worker has read the approvers of an older question from its form
    progress TEXT, -- what people are shown
    due_at BIGINT -- when to remind, to widen, or to count again
);
CREATE INDEX tallies_by_run ON approval_tallies (run_id);
CREATE INDEX due_tallies ON approval_tallies (due_at) WHERE due_at IS NOT NULL;

INSERT INTO approval_tallies (wait_id, run_id, due_at)
SELECT id, run_id, 0 FROM questions WHERE answer IS NULL AND server LIKE 'task %' AND request LIKE '%"x-approvers":[%';

-- For each rule that is not met, the people and groups that can still approve, and those that cannot.
CREATE TABLE wait_deciders (
    wait_id TEXT NOT NULL REFERENCES approval_tallies ON DELETE CASCADE,
    rule_number BIGINT NOT NULL,
    decider TEXT NOT NULL,
    is_barred BOOLEAN NOT NULL,
    PRIMARY KEY (wait_id, rule_number, decider)
) WITHOUT ROWID;

-- Those pins of a server's or a toolset's current version that have a rule for approvers.
CREATE TABLE approver_pins (
    resource_id TEXT PRIMARY KEY REFERENCES resources ON DELETE CASCADE,
    org TEXT NOT NULL,
    server TEXT NOT NULL,
    pins TEXT NOT NULL,
    UNIQUE (org, server)
);
