//! Runs and sessions: creating them, and reading them.

use abide_documents::variables::Variables;
use abide_proto::{
    caller::Caller,
    event::EventKind,
    id::{Digest, RunId, SessionId},
    message::{Part, Role, text_of},
    placeholders::Values,
    run::{Run, RunKind, RunState, Usage, Waiting},
};
use abide_rules::plan::{Plan, RunSpec};
use sqlx::types::Text;

use crate::{
    Arrival, Error, Fork, OutboxMessage, Parent, Result, Store, Target, error::unknown_run, from_json, mint, only,
    prefix_range, sql, timestamp, to_json, transaction::Tx,
};

pub struct NewRun {
    pub org: String,
    pub session: Option<SessionId>,
    /// The caller's id for the request, and a digest of its input.
    pub request: Option<(String, Digest)>,
    pub session_metadata: Values,
    pub session_name: Option<String>,
    /// A digest of an earlier session, for a new one.
    pub context: Option<String>,
    pub fork: Option<Fork>,
    pub parent: Option<Parent>,
    /// The id of the resource whose schedule has started it.
    pub schedule: Option<String>,
    /// The id of the `abide.Run` that waits for it.
    pub called_by: Option<String>,
    /// The channel's message that starts it.
    pub arrival: Option<Arrival>,
    /// Of the span that starts it.
    pub traceparent: Option<String>,
    /// Empty only for a fork. For a workflow, its input as JSON.
    pub message: String,
    /// The images among its attachments.
    pub images: Vec<Part>,
    pub notify: Vec<Target>,
    pub pin: RunSpec,
    pub variables: Variables,
    pub by: String,
}

impl NewRun {
    /// In a session of its own, with no variables.
    pub fn plain(org: &str, pin: RunSpec, message: &str, by: &str) -> Self {
        let (session, request, session_metadata, context, fork, images, notify, variables) = Default::default();
        let (org, message, by) = (org.into(), message.into(), by.into());
        Self {
            org,
            session_name: None,
            parent: None,
            schedule: None,
            called_by: None,
            arrival: None,
            traceparent: None,
            session,
            request,
            session_metadata,
            context,
            fork,
            message,
            images,
            notify,
            pin,
            variables,
            by,
        }
    }
}

/// What an activity has to know to work for a run.
pub struct Brief {
    pub org: String,
    pub caller: Caller,
    pub context: Option<String>,
    pub session: SessionId,
    /// The run whose workspace it works in.
    pub family: RunId,
    pub family_session: SessionId,
    pub pin: RunSpec,
    pub variables: Variables,
}

pub struct RunFilter {
    pub state: Option<RunState>,
    pub session: Option<SessionId>,
    pub children: bool,
    /// Only those that are older than this one.
    pub before: Option<RunId>,
    pub limit: u32,
}

sql::record! {
    struct Row {
        session_id: Text<SessionId>,
        org: String,
        agent: String,
        kind: Text<RunKind>,
        parent_id: Option<Text<RunId>>,
        model: Option<String>,
        state: Text<RunState>,
        output: Option<Text<Digest>>,
        reason: Option<String>,
        input_tokens: i64,
        output_tokens: i64,
        cost_micros: Option<i64>,
        stuck: Option<String>,
        created_at: i64,
        ended_at: Option<i64>,
    }
}

const BY_REQUEST: &str = "SELECT id, request_digest FROM runs WHERE org = $1 AND request_id = $2";

fn same_request(found: Option<(Text<RunId>, Text<Digest>)>, (id, digest): &(String, Digest)) -> Result<Option<RunId>> {
    match found {
        Some((run, known)) if known.0 != *digest => Err(Error::Refused(format!(
            "the request id `{id}` belongs to run {}, which had other input; use a new id",
            run.0
        ))),
        found => Ok(found.map(|(run, _)| run.0)),
    }
}

impl Store {
    /// The run that this request made before, if any.
    pub async fn requested(&self, org: &str, request: &(String, Digest)) -> Result<Option<RunId>> {
        same_request(sql::query_as(BY_REQUEST).bind(org).bind(&request.0).fetch_optional(&self.db.read).await?, request)
    }

    /// Adds a run to its session's queue.
    pub async fn create_run(&self, mut new: NewRun) -> Result<RunId> {
        let warning = match new.session {
            Some(session) => self.keep_harness(session, &mut new.pin).await?,
            None => None,
        };
        let (has_message, context) = (!new.message.is_empty(), self.pack(&new.context).await?);
        let parts: Vec<_> = [Part::Text(new.message)].into_iter().chain(new.images).collect();
        let (message, pin) = (self.pack(&parts).await?, self.pack(&new.pin).await?);
        let mut tx = self.begin().await?;
        if let Some(request) = &new.request {
            let found = sql::query_as(BY_REQUEST).bind(&new.org).bind(&request.0).fetch_optional(tx.db()).await?;
            if let Some(run) = same_request(found, request)? {
                return Ok(run);
            }
        }
        if let Some(parent) = &new.parent {
            let above = tx.lock(parent.run).await?;
            above.may_go_on()?;
            if let Some((task, _)) = parent.task
                && tx.open_task(&above, task).await?.is_none()
            {
                return Err(Error::Refused("its task has ended".into()));
            }
            let known = sql::query_scalar("SELECT id FROM runs WHERE parent_id = $1 AND parent_key = $2")
                .bind(Text(parent.run));
            if let Some(Text(child)) = known.bind(&parent.key).fetch_optional(tx.db()).await? {
                return Ok(child);
            }
        }
        let budget = new.pin.agent.spec.execution_config.budget();
        let (id, session, agent): (RunId, _, _) = (mint(), new.session.unwrap_or_else(mint), &new.pin.agent.slug);
        if let Some(arrival) = &new.arrival
            && let Some(earlier) = tx.receive(arrival, id, session).await?
        {
            return Ok(earlier);
        }
        let context = tx.put(&context).await?;
        let join = "INSERT INTO sessions (id, org, agent, creator, metadata, context, lineage, runs) VALUES ($1, $2, $3, $4, $5, $6, $1, 1)
                    ON CONFLICT (id) DO UPDATE SET runs = sessions.runs + 1 RETURNING runs, agent";
        let (turn, owner): (i64, String) = sql::query_as(join)
            .bind(Text(session))
            .bind(&new.org)
            .bind(agent)
            .bind(&new.by)
            .bind(to_json(&new.session_metadata))
            .bind(Text(context))
            .fetch_one(tx.db())
            .await?;
        if owner != *agent {
            return Err(Error::Refused(format!(
                "session {session} is a conversation with `{owner}`, not with `{agent}`"
            )));
        }
        let (message, pin) = (tx.put(&message).await?, tx.put(&pin).await?);
        sql::query(
            "INSERT INTO runs (id, org, agent, session_id, turn, request_id, request_digest, state, message, pin, variables,
                               created_by, unattended, approval_timeout_ms, notify, kind, schedule_id, max_cost_micros, max_tokens,
                               called_by, traceparent, reply_to, root_id, family_id, path, created_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, 'pending', $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $1, $1, $3, (SELECT now FROM clock))",
        )
        .bind(Text(id))
        .bind(&new.org)
        .bind(agent)
        .bind(Text(session))
        .bind(turn)
        .bind(new.request.as_ref().map(|(id, _)| id))
        .bind(new.request.as_ref().map(|(_, digest)| Text(digest)))
        .bind(Text(&message))
        .bind(Text(pin))
        .bind(self.key.seal(&id.to_string(), &new.variables))
        .bind(&new.by)
        .bind(new.pin.unattended)
        .bind(new.pin.agent.spec.execution_config.approval_patience().map(|patience| patience.as_millis() as i64)).bind(self.seal_targets(id, &new.notify))
        .bind(Text(if new.pin.workflow.is_some() { RunKind::Workflow } else { RunKind::Agent }))
        .bind(&new.schedule)
        .bind(budget.cost_micros.map(|cost| cost as i64))
        .bind(budget.tokens.map(|tokens| tokens as i64))
        .bind(&new.called_by)
        .bind(&new.traceparent)
        .bind(new.arrival.as_ref().map(Arrival::reply_to))
        .execute(tx.db())
        .await?;
        tx.adopt(id, session, agent, new.parent.as_ref()).await?;
        if let Some(Parent { run, task: Some((task, _)), .. }) = &new.parent {
            let update = sql::query("UPDATE tasks SET child_id = $3 WHERE run_id = $1 AND id = $2");
            update.bind(Text(run)).bind(Text(task)).bind(Text(id)).execute(tx.db()).await?;
        }
        if new.pin.is_peer() {
            tx.enrol(&new.org, session).await?;
        }
        if let Some(name) = &new.session_name {
            tx.rename(session, name).await?;
        }
        let run = tx.lock(id).await?;
        tx.claim_folders(&run, &new.pin).await?;
        if let Some(fork) = &new.fork {
            tx.inherit(&run, fork, has_message).await?;
        }
        if has_message {
            tx.log(&run, EventKind::UserMessage, Some(&message)).await?;
        }
        if let Some(warning) = warning {
            tx.log(&run, warning, None).await?;
        }
        tx.launch_next(session).await?;
        if !tx.posted && new.parent.is_none() {
            let message = "an earlier run of this session has not ended, so this one waits its turn".into();
            tx.log(&run, EventKind::Warning { message }, None).await?;
        }
        tx.commit().await?;
        Ok(id)
    }

    pub async fn brief(&self, run: RunId) -> Result<Brief> {
        let select = "SELECT r.org, s.id, s.creator, s.metadata, s.context, r.pin, r.variables, r.family_id, f.session_id
                      FROM runs r JOIN sessions s ON s.id = r.session_id JOIN runs f ON f.id = r.family_id WHERE r.id = $1";
        type Row = (
            String,
            Text<SessionId>,
            String,
            String,
            Text<Digest>,
            Text<Digest>,
            Option<Vec<u8>>,
            Text<RunId>,
            Text<SessionId>,
        );
        let row: Option<Row> = sql::query_as(select).bind(Text(run)).fetch_optional(&self.db.read).await?;
        let (org, session, creator, metadata, context, pin, variables, Text(family), Text(family_session)) =
            row.ok_or_else(|| unknown_run(run))?;
        let caller = Caller::of_session(session.0, &from_json(metadata)?, &creator);
        let variables = self.key.open(&run.to_string(), &variables.ok_or(Error::Stopped)?)?;
        Ok(Brief {
            org,
            caller,
            family,
            family_session,
            context: self.content(&context).await?,
            session: session.0,
            pin: self.content(&pin).await?,
            variables,
        })
    }

    /// Whom the session's runs act for.
    pub async fn caller(&self, session: SessionId) -> Result<Caller> {
        let select = sql::query_as("SELECT metadata, creator FROM sessions WHERE id = $1").bind(Text(session));
        let (metadata, creator): (String, String) = select.fetch_one(&self.db.read).await?;
        Ok(Caller::of_session(session, &from_json(metadata)?, &creator))
    }

    pub async fn pin(&self, run: RunId) -> Result<RunSpec> {
        let select = sql::query_scalar("SELECT pin FROM runs WHERE id = $1").bind(Text(run));
        let pin: Option<Text<Digest>> = select.fetch_optional(&self.db.read).await?;
        self.content(&pin.ok_or_else(|| unknown_run(run))?.0).await
    }

    /// The digest of the run's plan as it stands. None until setup has finished.
    pub async fn plan_version(&self, run: RunId) -> Result<Option<Digest>> {
        let select = sql::query_scalar("SELECT plan FROM runs WHERE id = $1").bind(Text(run));
        let plan: Option<Option<Text<Digest>>> = select.fetch_optional(&self.db.read).await?;
        Ok(plan.ok_or_else(|| unknown_run(run))?.map(|digest| digest.0))
    }

    pub async fn plan(&self, version: &Digest) -> Result<Plan> {
        self.content(version).await
    }

    /// Replaces the plan with one in which these tools of a server have changed, unless somebody else has revised it
    /// since. Their open approvals lapse, and their calls are dispatched again.
    pub async fn revise_plan(
        &self,
        run: RunId,
        from: &Digest,
        plan: &Plan,
        server: &str,
        changes: &[(String, String)],
    ) -> Result<()> {
        let packed = self.pack(plan).await?;
        let (mut tx, run) = self.begin_on(run).await?;
        run.may_go_on()?;
        if run.plan.as_deref() != Some(from) {
            return Ok(());
        }
        let digest = tx.put(&packed).await?;
        sql::query("UPDATE runs SET plan = $2 WHERE id = $1")
            .bind(Text(run.id()))
            .bind(Text(digest))
            .execute(tx.db())
            .await?;
        for (tool, difference) in changes {
            tx.log(
                &run,
                EventKind::Warning { message: format!("the tool {server}/{tool} is not as it was: {difference}") },
                None,
            )
            .await?;
            tx.lapse(&run, server, tool).await?;
        }
        tx.commit().await
    }

    /// Ends setup: the run's message enters the transcript, and it is running. The first plan stands.
    pub async fn record_plan(&self, run: RunId, plan: &Plan, events: Vec<EventKind>) -> Result<()> {
        let packed = self.pack(plan).await?;
        let (mut tx, run) = self.begin_on(run).await?;
        if run.plan.is_some() {
            return Ok(());
        }
        run.may_go_on()?;
        let digest = tx.put(&packed).await?;
        let position = match run.position {
            Some(inherited) => inherited,
            None => tx.append(&run, &Role::User, &run.message).await?,
        };
        let update = sql::query("UPDATE runs SET plan = $2, model = NULLIF($3, ''), position = $4 WHERE id = $1");
        update.bind(Text(run.id())).bind(Text(digest)).bind(&plan.model).bind(position).execute(tx.db()).await?;
        tx.refresh_waiting(&run).await?;
        let started = EventKind::Started { model: plan.model.clone(), tools: plan.tools.len() as u32 };
        for event in events.into_iter().chain((!plan.model.is_empty()).then_some(started)) {
            tx.log(&run, event, None).await?;
        }
        tx.commit().await
    }

    pub async fn run(&self, id: RunId) -> Result<Run> {
        let select = sql::fields("FROM runs WHERE id = $1").bind(Text(id));
        let row: Row = select.fetch_optional(&self.db.read).await?.ok_or_else(|| unknown_run(id))?;
        let output = match &row.output {
            Some(digest) if row.kind.0 == RunKind::Workflow => Some(self.content(digest).await?),
            Some(digest) => Some(text_of(&self.content::<Vec<Part>>(digest).await?).into()),
            None => None,
        };
        let ahead = "SELECT id FROM runs WHERE session_id = $1 AND launched AND state = 'waiting'";
        let waiter = match row.state.0 {
            RunState::Waiting | RunState::Paused => Some(Text(id)),
            RunState::Pending => sql::query_scalar(ahead).bind(row.session_id).fetch_optional(&self.db.read).await?,
            _ => None,
        };
        let waiting = match waiter {
            Some(Text(run)) => Waiting {
                approvals: self.open_approvals(run).await?,
                reviews: self.open_reviews(run).await?,
                questions: self.open_questions(run).await?,
                operations: self.awaited_operations(run).await?,
            },
            None => Waiting::default(),
        };
        Ok(Run {
            id,
            session: row.session_id.0,
            org: row.org,
            agent: row.agent,
            kind: row.kind.0,
            parent: row.parent_id.map(|parent| parent.0),
            model: row.model,
            // The last approval may have been decided between the two reads.
            state: if row.state.0 == RunState::Waiting && waiting.is_empty() { RunState::Running } else { row.state.0 },
            output,
            artifacts: self.artifacts(id).await?,
            reason: row.reason.filter(|_| row.state.is_final()).map(from_json).transpose()?,
            usage: Usage {
                input_tokens: row.input_tokens as u64,
                output_tokens: row.output_tokens as u64,
                cost_micros: row.cost_micros.map(|cost| cost as u64),
            },
            waiting,
            stuck: row.stuck,
            created_at: timestamp(row.created_at),
            ended_at: row.ended_at.map(timestamp),
        })
    }

    /// Newest first.
    pub async fn runs(&self, org: &str, filter: RunFilter) -> Result<Vec<Run>> {
        let mut select = sql::query_scalar::<Text<RunId>>("SELECT id FROM runs WHERE org = $1").bind(org);
        if let Some(state) = filter.state {
            select = select.push_bind(" AND state = ", Text(state));
        }
        if let Some(run) = filter.before {
            select =
                select.push_bind(" AND (created_at, id) < (SELECT created_at, id FROM runs WHERE id = ", Text(run));
            select = select.push(")");
        }
        select = match filter.session {
            Some(session) => select.push_bind(" AND session_id = ", Text(session)),
            None if filter.children => select,
            None => select.push(" AND parent_id IS NULL"),
        };
        let mut runs = Vec::new();
        for id in select
            .push_bind(" ORDER BY created_at DESC, id DESC LIMIT ", i64::from(filter.limit))
            .fetch_all(&self.db.read)
            .await?
        {
            runs.push(self.run(id.0).await?);
        }
        Ok(runs)
    }

    pub async fn find_run(&self, org: &str, prefix: &str) -> Result<RunId> {
        let (from, to) = prefix_range(prefix);
        let select = sql::query_scalar("SELECT id FROM runs WHERE id >= $1 AND id < $2 AND org || '' = $3 LIMIT 2");
        only("run", prefix, select.bind(from).bind(to).bind(org).fetch_all(&self.db.read).await?)
    }

    pub async fn find_session(&self, org: &str, prefix: &str) -> Result<SessionId> {
        let (from, to) = prefix_range(prefix);
        let select = sql::query_scalar("SELECT id FROM sessions WHERE id >= $1 AND id < $2 AND org = $3 LIMIT 2");
        only("session", prefix, select.bind(from).bind(to).bind(org).fetch_all(&self.db.read).await?)
    }
}

impl Tx<'_> {
    /// Starts the oldest live run of the session, unless it has been started. So there is one at a time. Of one
    /// run's sub-agents, four work at a time.
    pub async fn launch_next(&mut self, session: SessionId) -> Result<()> {
        sql::query("UPDATE sessions SET runs = runs WHERE id = $1").bind(Text(session)).execute(self.db()).await?;
        let launch = "UPDATE runs SET launched = TRUE WHERE NOT launched
                      AND id = (SELECT id FROM runs WHERE session_id = $1 AND ended_at IS NULL ORDER BY turn LIMIT 1)
                      AND (family_id = id OR (SELECT count(*) FROM runs s WHERE s.parent_id = runs.parent_id AND s.family_id <> s.id AND s.launched AND s.ended_at IS NULL) < 4)
                      RETURNING id";
        match sql::query_scalar(launch).bind(Text(session)).fetch_optional(self.db()).await? {
            Some(Text::<RunId>(run)) => self.post(run, OutboxMessage::Start).await,
            None => Ok(()),
        }
    }
}
