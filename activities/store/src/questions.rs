//! Questions that servers put to a person, and logins that runs wait for.

use std::collections::BTreeMap;

use abide_dispatch::{Continuation, InputNeeded, mcp_store::QuestionStore};
use abide_proto::{
    event::EventKind,
    id::{CallId, QuestionId, RunId},
    question::{Action, Answer, Question, Request},
};
use async_trait::async_trait;
use sqlx::types::Text;

use crate::{
    OutboxMessage, Result, Store,
    approvers::read_progress,
    from_json, mint, only, prefix_range, sql, timestamp, to_json,
    transaction::{LockedRun, Tx},
};

sql::row! {
    struct QuestionRow {
        id: Text<QuestionId>,
        run_id: Text<RunId>,
        agent: String,
        path: String,
        server: String,
        request: String,
        asked_at: i64,
        progress: Option<String>,
        is_open: bool,
    }
}

macro_rules! questions_where {
    ($condition:literal) => {
        concat!(
            "SELECT q.id, q.run_id, r.agent, r.path, q.server, q.request, q.asked_at,
                    (SELECT progress FROM approval_tallies WHERE wait_id = q.id) AS progress, q.answer IS NULL AS is_open
             FROM questions q JOIN runs r ON r.id = q.run_id WHERE ",
            $condition,
            " ORDER BY q.asked_at, q.id LIMIT 1000"
        )
    };
}

impl Store {
    pub(crate) async fn question_if_open(&self, id: &str) -> Result<Vec<Question>> {
        self.questions(questions_where!("q.id = $1 AND q.answer IS NULL"), id).await
    }

    pub(crate) async fn open_questions(&self, run: RunId) -> Result<Vec<Question>> {
        self.questions(questions_where!("q.id IN (SELECT id FROM questions WHERE run_id = $1 UNION ALL SELECT wait_id FROM child_waits WHERE run_id = $1) AND q.answer IS NULL"), &run.to_string()).await
    }

    pub async fn find_question(&self, org: &str, prefix: &str) -> Result<Question> {
        let (from, to) = prefix_range(prefix);
        let select = sql::query_scalar("SELECT id FROM questions WHERE id >= $1 AND id < $2 AND org = $3 LIMIT 2");
        let id: QuestionId =
            only("question", prefix, select.bind(from).bind(to).bind(org).fetch_all(&self.db.read).await?)?;
        Ok(self.questions(questions_where!("q.id = $1"), &id.to_string()).await?.remove(0))
    }

    /// Returns None while the question is open.
    pub async fn answer_to(&self, question: QuestionId) -> Result<Option<Answer>> {
        let select = sql::query_scalar("SELECT answer FROM questions WHERE id = $1").bind(Text(question));
        let sealed: Option<Vec<u8>> = select.fetch_one(&self.db.read).await?;
        sealed.map(|sealed| self.key.open(&question.to_string(), &sealed)).transpose()
    }

    /// Returns who has closed the question, and when.
    pub async fn answerer(&self, question: QuestionId) -> Result<(String, jiff::Timestamp)> {
        let select = sql::query_as("SELECT answered_by, answered_at FROM questions WHERE id = $1").bind(Text(question));
        select.fetch_one(&self.db.read).await.map(|(by, at)| (by, timestamp(at)))
    }

    /// The first answer is final. The same one again succeeds, and another is refused.
    pub async fn answer(&self, question: &Question, answer: &Answer, by: &str) -> Result<()> {
        let (tx, run) = self.begin_on(question.run).await?;
        self.answer_in(tx, &run, question, answer, by).await
    }

    /// Does the same as [`Self::answer`], and ends the transaction.
    pub(crate) async fn answer_in(
        &self,
        mut tx: Tx<'_>,
        run: &LockedRun,
        question: &Question,
        answer: &Answer,
        by: &str,
    ) -> Result<()> {
        if tx.close_question(run, question.id, answer, by).await? {
            tx.admit_answer(run.id(), question.id).await?;
            tx.enqueue(run.id(), OutboxMessage::Decided(question.id.into())).await?;
            return tx.commit().await;
        }
        drop(tx);
        self.check_late_answer(question, answer).await
    }

    /// Opens the questions about a repeatable call. A write's `input_required` is a settlement in the ledger.
    pub async fn await_input(&self, call: CallId, needed: &InputNeeded, round: u32) -> Result<()> {
        let (mut tx, run) = self.begin_on(call.run).await?;
        tx.await_input(&run, call, needed, round).await?;
        tx.commit().await
    }

    async fn questions(&self, select: &'static str, key: &str) -> Result<Vec<Question>> {
        let mut questions = Vec::new();
        for row in sql::query_as::<QuestionRow>(select).bind(key).fetch_all(&self.db.read).await? {
            questions.push(self.with_login_link(Question {
                id: row.id.0,
                run: row.run_id.0,
                agent: row.agent,
                path: row.path,
                server: row.server,
                request: from_json(row.request)?,
                asked_at: timestamp(row.asked_at),
                progress: read_progress(row.progress, row.is_open)?,
                for_staff: false,
            }));
        }
        Ok(questions)
    }
}

#[async_trait]
impl QuestionStore for Store {
    async fn open_question(&self, run: RunId, server: &str, request: &Request) -> Result<QuestionId> {
        let (mut tx, run) = self.begin_on(run).await?;
        run.require_not_stopping()?;
        let id = tx.find_or_open_question(&run, server, request).await?;
        tx.commit().await?;
        Ok(id)
    }

    async fn wait_for_answer(&self, run: RunId, question: QuestionId) -> Answer {
        let mut watch = self.watch(run);
        loop {
            if let Ok(Some(answer)) = self.answer_to(question).await {
                return answer;
            }
            watch.changed().await;
        }
    }

    async fn retire_question(&self, run: RunId, question: QuestionId) -> Result<()> {
        let (mut tx, run) = self.begin_on(run).await?;
        tx.close_question(&run, question, &Action::Cancel.into(), "abide").await?;
        sql::query("UPDATE questions SET reusable = FALSE WHERE id = $1").bind(Text(question)).execute(tx.db()).await?;
        tx.commit().await
    }

    async fn log_progress(&self, run: RunId, message: String) -> Result<()> {
        self.log(run, EventKind::Progress { message }).await
    }
}

impl Tx<'_> {
    /// `round` counts the call's sends so far. Of two attempts that report the same one, the first counts.
    pub async fn await_input(&mut self, run: &LockedRun, call: CallId, needed: &InputNeeded, round: u32) -> Result<()> {
        let row = self.call(call).await?;
        if row.is_settled() || row.continuation(self.store, call)?.round >= round {
            return Ok(());
        }
        let mut continuation = Continuation { round, state: needed.state.clone(), questions: BTreeMap::new() };
        if !run.stopping {
            for (key, request) in &needed.requests {
                continuation
                    .questions
                    .insert(key.clone(), self.insert_question(run, &row.server, request, false).await?);
            }
        }
        sql::query("UPDATE calls SET continuation = $4 WHERE run_id = $1 AND step = $2 AND ordinal = $3")
            .bind(Text(call.run))
            .bind(i64::from(call.step))
            .bind(i64::from(call.index))
            .bind(self.store.key.seal(&call.operation().to_string(), &continuation))
            .execute(self.db())
            .await?;
        Ok(())
    }

    pub async fn find_or_open_question(
        &mut self,
        run: &LockedRun,
        server: &str,
        request: &Request,
    ) -> Result<QuestionId> {
        let select = "SELECT id FROM questions WHERE run_id = $1 AND server = $2 AND request = $3 AND reusable";
        let select = sql::query_scalar(select).bind(Text(run.id())).bind(server).bind(to_json(request));
        match select.fetch_optional(self.db()).await? {
            Some(Text(id)) => Ok(id),
            None => self.insert_question(run, server, request, true).await,
        }
    }

    pub async fn insert_question(
        &mut self,
        run: &LockedRun,
        server: &str,
        request: &Request,
        reusable: bool,
    ) -> Result<QuestionId> {
        let question: QuestionId = mint();
        sql::query(
            "INSERT INTO questions VALUES ($1, $2, $3, $4, $5, $6, $7, (SELECT now FROM clock), NULL, NULL, NULL)",
        )
        .bind(Text(question))
        .bind(&run.org)
        .bind(Text(run.id()))
        .bind(server)
        .bind(to_json(request))
        .bind(matches!(request, Request::Login { .. }))
        .bind(reusable)
        .execute(self.db())
        .await?;
        self.log(
            run,
            EventKind::QuestionAsked { server: server.into(), question, message: request.message().into() },
            None,
        )
        .await?;
        if run.unattended {
            self.close_question(run, question, &Action::Decline.into(), "abide, since the run is unattended").await?;
        } else {
            self.announce_wait(run).await?;
        }
        Ok(question)
    }

    /// Returns false if it was closed before.
    pub async fn close_question(
        &mut self,
        run: &LockedRun,
        question: QuestionId,
        answer: &Answer,
        by: &str,
    ) -> Result<bool> {
        // A login that was given is over: if the new token is refused too, that is a new question.
        let close = "UPDATE questions SET answer = $2, answered_by = $4, answered_at = (SELECT now FROM clock),
                     reusable = reusable AND NOT (is_login AND $3) WHERE id = $1 AND answer IS NULL RETURNING server";
        let sealed = self.store.key.seal(&question.to_string(), answer);
        let close =
            sql::query_scalar(close).bind(Text(question)).bind(sealed).bind(answer.action == Action::Accept).bind(by);
        let Some(server) = close.fetch_optional(self.db()).await? else { return Ok(false) };
        self.log(run, EventKind::QuestionAnswered { server, question, action: answer.action, by: by.into() }, None)
            .await?;
        self.refresh_state(run).await?;
        Ok(true)
    }

    /// Withdraws the questions of one server, or of all, once no call or task is left that could use an answer.
    pub async fn withdraw_questions(&mut self, run: &LockedRun, server: Option<&str>) -> Result<()> {
        let retire = "UPDATE questions SET reusable = FALSE
                      WHERE run_id = $1 AND server = COALESCE($2, server) AND (reusable OR answer IS NULL)
                        AND NOT ($3 AND is_login AND answer IS NULL AND EXISTS (
                            SELECT 1 FROM tasks WHERE run_id = $1 AND state = 'open' AND login_question_id = questions.id))
                      RETURNING id";
        let retire = sql::query_scalar(retire).bind(Text(run.id())).bind(server).bind(server.is_some());
        for Text(question) in retire.fetch_all(self.db()).await? {
            self.close_question(run, question, &Action::Cancel.into(), "abide").await?;
        }
        Ok(())
    }
}
