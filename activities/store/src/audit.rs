//! The audit log. An entry is written before its action begins, so there is no action without one.

use abide_proto::access::AuditEntry;

use crate::{Result, Store, sql, timestamp};

impl Store {
    /// Writes an entry, and returns its number.
    pub async fn audit(&self, org: &str, who: &str, token: Option<&str>, action: &str, subject: &str) -> Result<i64> {
        let insert = "INSERT INTO audit (org, at, who, token, action, subject) VALUES ($1, (SELECT now FROM clock), $2, $3, $4, $5) RETURNING seq";
        sql::query_scalar(insert)
            .bind(org)
            .bind(who)
            .bind(token)
            .bind(action)
            .bind(subject)
            .fetch_one(&self.db.write)
            .await
    }

    /// Notes that somebody makes tokens for end users, at most once an hour, since a backend makes one for each page view.
    pub async fn audit_end_user_tokens(&self, org: &str, who: &str, token: Option<&str>) -> Result<()> {
        let subject = "tokens for end users, from now for up to an hour";
        let insert = "INSERT INTO audit (org, at, who, token, action, subject, outcome)
                      SELECT $1, now, $2, $3, 'CreateEndUserToken', $4, 'done' FROM clock WHERE NOT EXISTS (
                          SELECT 1 FROM audit WHERE action = 'CreateEndUserToken' AND org = $1 AND who = $2
                          AND at > (SELECT now FROM clock) - 3600000 AND COALESCE(token, '') = COALESCE($3, '') AND outcome = 'done')";
        sql::query(insert).bind(org).bind(who).bind(token).bind(subject).execute(&self.db.write).await.map(drop)
    }

    /// Stores the action's outcome, and a more exact subject if the action has found one.
    pub async fn conclude_audit(&self, seq: i64, outcome: &str, subject: Option<&str>) -> Result<()> {
        let update = sql::query("UPDATE audit SET outcome = $2, subject = COALESCE($3, subject) WHERE seq = $1");
        update.bind(seq).bind(outcome).bind(subject).execute(&self.db.write).await.map(drop)
    }

    pub async fn audit_log(&self, org: &str, before: Option<u64>, limit: u32) -> Result<Vec<AuditEntry>> {
        let select = "SELECT seq, at, who, token, action, subject, outcome FROM audit WHERE org = $1 AND seq < $2 ORDER BY seq DESC LIMIT $3";
        let before = before.and_then(|seq| i64::try_from(seq).ok()).unwrap_or(i64::MAX);
        let entry = |(seq, at, who, token, action, subject, outcome): (i64, _, _, _, _, _, _)| AuditEntry {
            seq: seq as u64,
            at: timestamp(at),
            who,
            token,
            action,
            subject,
            outcome,
        };
        let rows = sql::query_as(select).bind(org).bind(before).bind(i64::from(limit)).fetch_all(&self.db.read).await?;
        Ok(rows.into_iter().map(entry).collect())
    }
}
