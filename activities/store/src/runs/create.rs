//! Creates a run, and adds it to its session's queue.

use abide_documents::variables::Variables;
use abide_proto::{
    event::EventKind,
    id::{Digest, RunId, SessionId},
    message::Part,
    placeholders::Values,
    run::RunKind,
    run_limits::SpendingCap,
};
use abide_rules::{lifecycle::admission, plan::RunSpec, workspaces::folders_to_claim};
use sqlx::types::Text;

use crate::{
    DeliveryReceipt, Error, Fork, InboundMessage, NotificationTarget, Parent, Result, Store, mint, sql, sql::LockScope,
    to_json, transaction::Tx,
};

/// A prepared run, which is the same whoever has asked for it.
pub struct NewRun {
    pub org: String,
    /// The W3C `traceparent` of the span that starts it.
    pub traceparent: Option<String>,
    /// The user's message, which is empty only for a fork. For a workflow it is the input as JSON.
    pub message: String,
    /// The images and PDFs that go with the message, or a text in place of one that cannot.
    pub attachments: Vec<Part>,
    pub notify: Vec<NotificationTarget>,
    pub run_spec: RunSpec,
    pub variables: Variables,
    /// Who asks for the run, by the name that logs show.
    pub by: String,
}

/// The session that a new run joins, and what has started it. With the default, it has a new session and no parent.
#[derive(Default)]
pub struct RunLinks {
    pub session: Option<SessionId>,
    /// The caller's id for the request, and a digest of its input.
    pub request: Option<(String, Digest)>,
    pub session_metadata: Values,
    pub session_name: Option<String>,
    /// The budget of the end user's token that starts it.
    pub end_user_budget: Option<SpendingCap>,
    /// A summary of an earlier session, which a new session begins with.
    pub context: Option<String>,
    pub fork: Option<Fork>,
    pub parent: Option<Parent>,
    /// The user whose own logins it uses. A child has its parent's.
    pub login_user: Option<String>,
    /// The run that starts it and does not wait for it. It is no child, but has that run's metadata, budgets, requesters and user's logins.
    pub detached_from: Option<RunId>,
    /// The id of the resource whose schedule has started it.
    pub schedule: Option<String>,
    /// The id of the `abide.Run` that waits for it.
    pub called_by: Option<String>,
    /// The channel's message that starts it.
    pub arrival: Option<InboundMessage>,
    /// The receipt of the trigger's delivery that starts it, which has the id for the run.
    pub delivery: Option<DeliveryReceipt>,
}

impl NewRun {
    /// Returns a run with no variables.
    pub fn plain(org: &str, run_spec: RunSpec, message: &str, by: &str) -> Self {
        Self {
            org: org.into(),
            traceparent: None,
            message: message.into(),
            attachments: Vec::new(),
            notify: Vec::new(),
            run_spec,
            variables: Variables::default(),
            by: by.into(),
        }
    }
}

/// The columns of a new run's row that the transaction has made, and not the caller.
struct AssignedColumns<'a> {
    id: RunId,
    session: SessionId,
    position: i64,
    message: &'a Digest,
    run_spec: &'a Digest,
}

impl Store {
    /// Returns the run that this request has created before, if any.
    pub async fn run_of_request(&self, org: &str, request: &(String, Digest)) -> Result<Option<RunId>> {
        run_of_request(self, (&self.db.read).into(), org, request).await
    }

    /// Adds a run to its session's queue. A repeated request, child, channel message or delivery returns the earlier run instead.
    pub async fn create_run(&self, mut new: NewRun, links: RunLinks) -> Result<RunId> {
        let warning = match links.session {
            Some(session) => self.keep_harness(session, &mut new.run_spec).await?,
            None => None,
        };
        let has_message = !new.message.is_empty();
        let mut parts = vec![Part::Text(std::mem::take(&mut new.message))];
        parts.append(&mut new.attachments);
        let context = self.pack(&links.context).await?;
        let message = self.pack(&parts).await?;
        let run_spec = self.pack(&new.run_spec).await?;

        let mut tx = self.begin(lock_scope(&new, &links)).await?;
        if let Some(request) = &links.request
            && let Some(earlier) = run_of_request(self, tx.db(), &new.org, request).await?
        {
            return Ok(earlier);
        }
        if let Some(parent) = &links.parent
            && let Some(earlier) = tx.admit_child(parent).await?
        {
            return Ok(earlier);
        }
        if let Some(receipt) = &links.delivery
            && let Some(earlier) = tx.save_receipt(receipt).await?
        {
            return Ok(earlier);
        }
        let id: RunId = links.delivery.as_ref().map_or_else(mint, |receipt| receipt.run);
        let session = links.session.unwrap_or_else(mint);
        if let Some(arrival) = &links.arrival
            && let Some(earlier) = tx.receive(arrival, id, session).await?
        {
            return Ok(earlier);
        }

        for attachment in &new.run_spec.inputs.attachments {
            tx.keep_attachment(&attachment.sha256).await?;
        }
        let context = tx.put(&context).await?;
        let position = tx.join_session(session, &new, &links, &context).await?;
        let message = tx.put(&message).await?;
        let run_spec = tx.put(&run_spec).await?;
        tx.insert_run(&new, &links, AssignedColumns { id, session, position, message: &message, run_spec: &run_spec })
            .await?;
        tx.add_to_tree(id, session, &new.run_spec.agent.slug, links.parent.as_ref()).await?;
        let starter = links.parent.as_ref().map(|parent| parent.run).or(links.detached_from);
        tx.set_login_user(id, links.login_user.as_deref(), starter).await?;
        for name in links.arrival.iter().flat_map(|arrival| &arrival.staff_names) {
            tx.add_requester(id, name).await?;
        }
        if let Some(starter) = links.detached_from {
            tx.inherit_starter(id, starter).await?;
            tx.inherit_requesters(id, starter).await?;
        }
        if let Some(Parent { run, task: Some((task, _)), .. }) = &links.parent {
            let update = sql::query("UPDATE tasks SET child_id = $3 WHERE run_id = $1 AND id = $2");
            update.bind(Text(run)).bind(Text(task)).bind(Text(id)).execute(tx.db()).await?;
        }
        if new.run_spec.is_peer() {
            tx.register_peer(&new.org, session).await?;
        }
        if let Some(name) = &links.session_name {
            tx.rename(session, name).await?;
        }

        let run = tx.lock(id).await?;
        let awaits_folders = if links.delivery.is_some() {
            tx.claim_or_await_folders(&run, &new.run_spec).await?
        } else {
            tx.claim_folders(&run, &new.run_spec).await?;
            false
        };
        if let Some(fork) = &links.fork {
            tx.copy_forked_session(&run, fork, has_message).await?;
            tx.inherit_requesters(id, fork.of).await?;
        }
        if has_message {
            tx.log(&run, EventKind::UserMessage, Some(&message)).await?;
        }
        if let Some(warning) = warning {
            tx.log(&run, warning, None).await?;
        }
        tx.launch_next(session).await?;
        if !tx.posted && links.parent.is_none() {
            let message = if awaits_folders {
                "an earlier run in its local folder has not ended, so this one waits its turn; `abide inbox` shows what waits for a person"
            } else {
                "an earlier run of this session has not ended, so this one waits its turn"
            };
            tx.log(&run, EventKind::Warning { message: message.into() }, None).await?;
        }
        match links.detached_from {
            Some(starter) => tx.tag_detached_run(id, starter).await?,
            None => tx.tag_new_run(id).await?,
        }
        if let Some(cap) = links.end_user_budget {
            tx.save_end_user_budget(id, cap).await?;
        }
        if links.parent.is_none() {
            tx.require_room_for_live_run(id).await?;
        }
        tx.commit().await?;
        Ok(id)
    }
}

/// Most starts go side by side, since the rows of a session and of a parent's tree put those that meet there in order.
fn lock_scope<'a>(new: &'a NewRun, links: &'a RunLinks) -> LockScope<'a> {
    // A local folder can overlap with one that a run of any organisation claims.
    if !folders_to_claim(&new.run_spec).is_empty() {
        return LockScope::Store;
    }
    // A channel's message is checked against rows that may not exist yet. A fork locks another tree after its own writes.
    if links.arrival.is_some() || links.fork.is_some() {
        return LockScope::Organisation(&new.org);
    }
    LockScope::Start { org: &new.org, request_id: links.request.as_ref().map(|(id, _)| id.as_str()) }
}

async fn run_of_request(
    store: &Store,
    db: sql::QueryTarget<'_>,
    org: &str,
    request: &(String, Digest),
) -> Result<Option<RunId>> {
    let (request_id, input) = request;
    let select = sql::query_as::<(Option<Text<RunId>>, Option<Text<Digest>>)>(
        "SELECT id, request_digest FROM runs WHERE org = $1 AND request_id = $2
         UNION ALL SELECT NULL, NULL FROM erased_requests WHERE request_key = $3",
    );
    let select = select.bind(org).bind(request_id).bind(Text(store.erased_key(org, request_id)));
    let Some(found) = select.fetch_optional(db).await? else { return Ok(None) };
    let (Some(Text(run)), Some(Text(earlier_input))) = found else {
        return Err(Error::Refused(
            "this request id has started a run that was erased since, so it starts no other".into(),
        ));
    };
    admission::require_same_input(request_id, input, run, &earlier_input).map_err(Error::Refused)?;
    Ok(Some(run))
}

impl Tx<'_> {
    /// Locks the parent, and fails if it or its task has ended. Returns the child that it already has under this key.
    async fn admit_child(&mut self, parent: &Parent) -> Result<Option<RunId>> {
        let parent_run = self.lock(parent.run).await?;
        parent_run.require_not_stopping()?;
        if let Some((task, _)) = parent.task
            && self.open_task(&parent_run, task).await?.is_none()
        {
            return Err(Error::Refused("its task has ended".into()));
        }
        let select = sql::query_scalar("SELECT id FROM runs WHERE parent_id = $1 AND parent_key = $2");
        let child: Option<Text<RunId>> =
            select.bind(Text(parent.run)).bind(&parent.key).fetch_optional(self.db()).await?;
        Ok(child.map(|child| child.0))
    }

    /// Creates the session if it is new. Returns the run's place in the session's queue, counted from 1.
    async fn join_session(
        &mut self,
        session: SessionId,
        new: &NewRun,
        links: &RunLinks,
        context: &Digest,
    ) -> Result<i64> {
        let agent = &new.run_spec.agent.slug;
        let join = "INSERT INTO sessions (id, org, agent, creator, metadata, context, lineage, runs) VALUES ($1, $2, $3, $4, $5, $6, $1, 1)
                    ON CONFLICT (id) DO UPDATE SET runs = sessions.runs + 1 RETURNING runs, agent";
        let (position, session_agent): (i64, String) = sql::query_as(join)
            .bind(Text(session))
            .bind(&new.org)
            .bind(agent)
            .bind(&new.by)
            .bind(to_json(&links.session_metadata))
            .bind(Text(context))
            .fetch_one(self.db())
            .await?;
        admission::require_same_agent(session, &session_agent, agent).map_err(Error::Refused)?;
        Ok(position)
    }

    async fn insert_run(&mut self, new: &NewRun, links: &RunLinks, assigned: AssignedColumns<'_>) -> Result<()> {
        let AssignedColumns { id, session, position, message, run_spec } = assigned;
        let kind = if new.run_spec.workflow.is_some() { RunKind::Workflow } else { RunKind::Agent };
        let config = &new.run_spec.agent.spec.execution_config;
        let budget = config.budget();
        sql::query(
            "INSERT INTO runs (id, org, agent, session_id, turn, request_id, request_digest, state, message, pin, variables,
                               created_by, unattended, approval_timeout_ms, notify, kind, schedule_id, max_cost_micros, max_tokens,
                               called_by, traceparent, reply_to, root_id, family_id, path, is_tagged, created_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, 'pending', $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $1, $1, $3, TRUE, (SELECT now FROM clock))",
        )
        .bind(Text(id))
        .bind(&new.org)
        .bind(&new.run_spec.agent.slug)
        .bind(Text(session))
        .bind(position)
        .bind(links.request.as_ref().map(|(id, _)| id))
        .bind(links.request.as_ref().map(|(_, digest)| Text(digest)))
        .bind(Text(message))
        .bind(Text(run_spec))
        .bind(self.store.key.seal(&id.to_string(), &new.variables))
        .bind(&new.by)
        .bind(new.run_spec.unattended)
        .bind(config.parsed_approval_timeout().map(|timeout| timeout.as_millis() as i64))
        .bind(self.store.seal_targets(id, &new.notify))
        .bind(Text(kind))
        .bind(&links.schedule)
        .bind(budget.cost_micros.map(|cost| cost as i64))
        .bind(budget.tokens.map(|tokens| tokens as i64))
        .bind(&links.called_by)
        .bind(&new.traceparent)
        .bind(links.arrival.as_ref().map(InboundMessage::reply_to))
        .execute(self.db())
        .await?;
        Ok(())
    }
}
