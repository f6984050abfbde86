-- Each organisation, agent and pair of metadata that a run has had. Deleting a row takes its name out of all totals.
CREATE TABLE tags (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    digest TEXT NOT NULL UNIQUE,
    dimension BIGINT NOT NULL, -- the same for tags that differ only in their values
    org TEXT NOT NULL,
    kind TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    first_seen_with TEXT NOT NULL -- for metadata, the digests of all pairs of the first session that had it
);

-- No foreign key leads to `tags`, since all starts of an organisation would then lock one row.
CREATE TABLE run_tags (
    run_id TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    tag_id BIGINT NOT NULL,
    created_at BIGINT NOT NULL, -- the run's
    PRIMARY KEY (run_id, tag_id)
) WITHOUT ROWID;
CREATE INDEX runs_by_tag ON run_tags (tag_id, created_at, run_id);

-- What the runs with a tag have spent themselves, without their children. The rows outlive the runs.
CREATE TABLE usage_totals (
    dimension BIGINT NOT NULL,
    period BIGINT NOT NULL, -- a day as 20270104, or a month as 202701
    tag_id BIGINT NOT NULL,
    agent TEXT NOT NULL,
    kind TEXT NOT NULL,
    model TEXT NOT NULL,
    slot BIGINT NOT NULL, -- transactions that add to one total at the same time use different rows
    runs BIGINT NOT NULL,
    input_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    cached_tokens BIGINT NOT NULL,
    cost_micros BIGINT NOT NULL,
    unpriced_tokens BIGINT NOT NULL,
    unpriced_calls BIGINT NOT NULL,
    PRIMARY KEY (dimension, period, tag_id, agent, kind, model, slot)
) WITHOUT ROWID;

-- The budgets of each Organization document, in a form that can be joined with a run's tags.
CREATE TABLE budgets (
    resource_id TEXT NOT NULL REFERENCES resources ON DELETE CASCADE,
    position BIGINT NOT NULL,
    dimension BIGINT NOT NULL,
    value TEXT, -- null covers each tag of the dimension
    period TEXT,
    max_cost_micros BIGINT,
    max_tokens BIGINT,
    max_live_runs BIGINT,
    PRIMARY KEY (resource_id, position)
);
CREATE INDEX budgets_by_dimension ON budgets (dimension);

-- The budget of the end user's token that has started a run.
CREATE TABLE end_user_budgets (
    run_id TEXT PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    period TEXT NOT NULL,
    max_cost_micros BIGINT,
    max_tokens BIGINT
) WITHOUT ROWID;

-- A worker gives the runs of earlier releases their tags and their reason's code, and adds their usage to the totals.
ALTER TABLE runs ADD COLUMN is_tagged BOOLEAN NOT NULL DEFAULT FALSE;
ALTER TABLE runs ADD COLUMN has_own_usage BOOLEAN NOT NULL DEFAULT FALSE;
ALTER TABLE runs ADD COLUMN shared_budget_warned BOOLEAN NOT NULL DEFAULT FALSE;
ALTER TABLE runs ADD COLUMN reason_code TEXT; -- only once the run has ended
CREATE INDEX untagged_runs ON runs (id) WHERE NOT is_tagged;
CREATE INDEX runs_by_agent ON runs (org, agent, created_at, id);
CREATE INDEX runs_by_reason ON runs (org, reason_code, created_at, id) WHERE reason_code IS NOT NULL;

ALTER TABLE model_calls ADD COLUMN model TEXT NOT NULL DEFAULT '';
