//! The questions by which runs wait for a login.

use abide_dispatch::{
    LoginNeeded, LoginWait,
    mcp_store::{LoginKey, LoginOwner, ServerKey},
};
use abide_proto::{
    id::{QuestionId, RunId, TaskId},
    question::{Action, Question, Request},
};
use sqlx::types::Text;

use crate::{
    OutboxMessage, Result, Store, from_json, sql,
    sql::LockScope,
    transaction::{LockedRun, Tx},
};

impl Store {
    /// Puts the need for a login into the inbox.
    pub async fn await_login(&self, run: RunId, server: &str, needed: &LoginNeeded) -> Result<LoginWait> {
        self.await_login_in_task(run, None, server, needed).await
    }

    /// With a `task`, the question is withdrawn when the last task that waits for it is stopped.
    pub async fn await_login_in_task(
        &self,
        run: RunId,
        task: Option<TaskId>,
        server: &str,
        needed: &LoginNeeded,
    ) -> Result<LoginWait> {
        let request = match &needed.owner {
            LoginOwner::Nobody => return Ok(LoginWait::Declined),
            LoginOwner::Organisation => Request::Login { message: needed.message.clone(), user: None, url: None },
            LoginOwner::User(user) => Request::Login {
                message: format!("Log in to {server} with your own account."),
                user: Some(user.clone()),
                url: None,
            },
        };
        // A login that is being saved has to see this question, or else to be seen here.
        let org = sql::query_scalar("SELECT org FROM runs WHERE id = $1").bind(Text(run));
        let org: String = org.fetch_one(&self.db.read).await?;
        let mut tx = self.begin(LockScope::Start { org: &org, request_id: None }).await?;
        let run = tx.lock(run).await?;
        run.require_not_stopping()?;
        let server_key = ServerKey { org: org.clone(), slug: server.into() };
        let row = LoginKey { server: server_key, owner: needed.owner.clone() }.row();
        let newer = sql::query("SELECT 1 FROM logins WHERE org = $1 AND server = $2 AND version > $3");
        if newer.bind(&row.org).bind(&row.slug).bind(needed.version).fetch_optional(tx.db()).await?.is_some() {
            return Ok(LoginWait::Over);
        }
        if let Some(task) = task
            && tx.open_task(&run, task).await?.is_none()
        {
            return Ok(LoginWait::Declined);
        }
        let question = tx.find_or_open_question(&run, server, &request).await?;
        if let Some(task) = task {
            let update = sql::query("UPDATE tasks SET login_question_id = $3 WHERE run_id = $1 AND id = $2");
            update.bind(Text(run.id())).bind(Text(task)).bind(Text(question)).execute(tx.db()).await?;
        }
        let answered = sql::query_scalar("SELECT answer IS NOT NULL FROM questions WHERE id = $1").bind(Text(question));
        let wait = if answered.fetch_one(tx.db()).await? { LoginWait::Declined } else { LoginWait::Open(question) };
        tx.commit().await?;
        Ok(wait)
    }

    /// Sets the address that a question's id is appended to, for the page on which its user logs in.
    pub fn set_login_pages(&self, address: String) {
        self.login_pages.get_or_init(|| address);
    }

    pub(crate) fn with_login_link(&self, mut question: Question) -> Question {
        if let Request::Login { user: Some(_), url, .. } = &mut question.request {
            *url = self.login_pages.get().map(|address| format!("{address}/{}", question.id));
        }
        question
    }
}

impl Tx<'_> {
    /// Wakes the runs that wait for this login, and none that waits for another user's.
    pub(super) async fn close_login_questions(&mut self, key: &LoginKey, by: &str) -> Result<()> {
        let select = sql::query_as(
            "SELECT id, run_id, request FROM questions WHERE org = $1 AND answer IS NULL AND server = $2 AND is_login",
        );
        let waiting: Vec<(Text<QuestionId>, Text<RunId>, String)> =
            select.bind(&key.server.org).bind(&key.server.slug).fetch_all(self.db()).await?;
        for (Text(question), Text(run), request) in waiting {
            if !matches!(from_json(request)?, Request::Login { user, .. } if user.as_deref() == key.owner.user()) {
                continue;
            }
            let run = self.lock(run).await?;
            self.close_question(&run, question, &Action::Accept.into(), by).await?;
            self.enqueue(run.id(), OutboxMessage::Decided(question.into())).await?;
        }
        Ok(())
    }

    /// Withdraws the login that a stopped task has waited for, unless another task or a call can still use it.
    pub(crate) async fn withdraw_login_of_task(
        &mut self,
        run: &LockedRun,
        question: QuestionId,
        task: TaskId,
    ) -> Result<()> {
        let retire = "UPDATE questions SET reusable = FALSE WHERE id = $2 AND reusable
            AND NOT EXISTS (SELECT 1 FROM tasks WHERE run_id = $1 AND state = 'open' AND login_question_id = $2 AND id <> $3)
            AND NOT EXISTS (SELECT 1 FROM calls WHERE run_id = $1 AND server = questions.server AND outcome IS NULL)";
        let retire = sql::query(retire).bind(Text(run.id())).bind(Text(question)).bind(Text(task));
        if retire.execute(self.db()).await?.rows_affected() == 1 {
            self.close_question(run, question, &Action::Cancel.into(), "abide").await?;
        }
        Ok(())
    }
}
