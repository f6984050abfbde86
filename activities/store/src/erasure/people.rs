//! Erases what the store has of a customer besides sessions and records: tokens, logins, addresses and names.

use std::collections::BTreeSet;

use abide_documents::trigger_status::{DeliveryOutcome, TriggerDelivery};
use abide_proto::{actor::end_user_name, id::RunId, placeholders::Values};

use crate::{Result, Store, from_json, sql, sql::LockScope, to_json};

const ERASED_REASON: &str = "an erasure has removed the reason, since it may have quoted a customer's payload";

fn has_all(metadata: &Values, wanted: &Values) -> bool {
    wanted.iter().all(|(key, value)| metadata.get(key) == Some(value))
}

/// Replaces a name wherever it is whole in a list of approvers or requesters.
fn with_name_replaced(subject: &str, name: &str, replacement: &str) -> String {
    let mut subject = format!("{subject};");
    for separator in [", ", ";", ")"] {
        subject = subject.replace(&format!(" {name}{separator}"), &format!(" {replacement}{separator}"));
    }
    subject.pop();
    subject
}

impl Store {
    /// Lists the end users' tokens whose runs would have this metadata, each as its id and its end user.
    pub async fn end_user_tokens_with(&self, org: &str, wanted: &Values) -> Result<Vec<(String, String)>> {
        let select = sql::query_as("SELECT id, person, metadata FROM tokens WHERE org = $1 AND end_user").bind(org);
        let rows: Vec<(String, String, String)> = select.fetch_all(&self.db.read).await?;
        let mut tokens = Vec::new();
        for (id, end_user, metadata) in rows {
            let mut metadata: Values = from_json(metadata)?;
            metadata.insert(abide_proto::actor::END_USER_KEY.into(), end_user.clone());
            if has_all(&metadata, wanted) {
                tokens.push((id, end_user));
            }
        }
        Ok(tokens)
    }

    pub async fn delete_tokens(&self, ids: impl IntoIterator<Item = &str>) -> Result<()> {
        let mut tx = self.begin(LockScope::Rows).await?;
        for id in ids {
            sql::query("DELETE FROM tokens WHERE id = $1").bind(id).defer(tx.db()).await?;
        }
        tx.commit().await
    }

    pub async fn count_logins_of_end_user(&self, org: &str, end_user: &str) -> Result<u64> {
        let select = sql::query_scalar::<i64>("SELECT count(*) FROM logins WHERE org = $1 AND user_name = $2");
        Ok(select.bind(org).bind(end_user_name(end_user)).fetch_one(&self.db.read).await? as u64)
    }

    /// Deletes the end user's tokens and logins. What they did stays in the audit log, under a digest of their id.
    pub async fn erase_end_user(&self, org: &str, end_user: &str) -> Result<()> {
        let name = end_user_name(end_user);
        let pseudonym = end_user_name(&self.pseudonym(org, end_user));
        let select = "SELECT seq, subject FROM audit WHERE org = $1 AND replace(subject, $2, '') <> subject";
        let mentions: Vec<(i64, String)> = sql::query_as(select).bind(org).bind(&name).fetch_all(&self.db.read).await?;
        let mut tx = self.begin(LockScope::Rows).await?;
        let delete = sql::query("DELETE FROM tokens WHERE org = $1 AND person = $2 AND end_user");
        delete.bind(org).bind(end_user).execute(tx.db()).await?;
        tx.forget_logins_of(org, &name).await?;
        let rename = sql::query("UPDATE audit SET who = $3 WHERE org = $1 AND who = $2").bind(org).bind(&name);
        rename.bind(&pseudonym).execute(tx.db()).await?;
        for (seq, subject) in mentions {
            let update = sql::query("UPDATE audit SET subject = $2 WHERE seq = $1").bind(seq);
            update.bind(with_name_replaced(&subject, &name, &pseudonym)).defer(tx.db()).await?;
        }
        tx.commit().await
    }

    /// A number that the sender has given up stays, so that its next owner does not get the roles that are bound to it.
    pub async fn erase_sender_addresses(&self, org: &str, sender: &str) -> Result<()> {
        let mut tx = self.begin(LockScope::Rows).await?;
        // An arrival outlasts its run, so their sessions do not lead to all of them.
        let select = sql::query_as(
            "SELECT a.channel_id, a.id FROM arrivals a JOIN resources r ON r.id = a.channel_id WHERE r.org = $1
             AND COALESCE((SELECT s.sender FROM sender_addresses s WHERE s.org = $1 AND s.address = a.sender), a.sender) = $2",
        );
        let arrivals = select.bind(org).bind(sender).fetch_all(tx.db()).await?;
        tx.replace_arrivals_with_digests(arrivals).await?;
        let delete = sql::query("DELETE FROM sender_addresses WHERE org = $1 AND sender = $2 AND is_current");
        delete.bind(org).bind(sender).execute(tx.db()).await?;
        tx.commit().await
    }

    /// Takes the deliveries that reached these runs, or had this metadata, off their triggers' lists. Their receipts stay.
    ///
    /// A delivery that was refused before it had any metadata may be anybody's, so it loses its reason.
    pub async fn erase_listed_deliveries(&self, org: &str, runs: &BTreeSet<RunId>, wanted: &Values) -> Result<()> {
        let select = sql::query_as(
            "SELECT t.trigger_id, t.id, t.delivery FROM trigger_deliveries t JOIN resources r ON r.id = t.trigger_id WHERE r.org = $1",
        );
        let rows: Vec<(String, String, String)> = select.bind(org).fetch_all(&self.db.read).await?;
        for (trigger, id, delivery) in rows {
            let mut delivery: TriggerDelivery = from_json(delivery)?;
            if delivery.run.is_some_and(|run| runs.contains(&run)) || has_all(&delivery.metadata, wanted) {
                let delete = sql::query("DELETE FROM trigger_deliveries WHERE trigger_id = $1 AND id = $2");
                delete.bind(trigger).bind(id).execute(&self.db.write).await?;
            } else if delivery.outcome == DeliveryOutcome::Refused && delivery.metadata.is_empty() {
                delivery.reason = Some(ERASED_REASON.into());
                let update =
                    sql::query("UPDATE trigger_deliveries SET delivery = $3 WHERE trigger_id = $1 AND id = $2");
                update.bind(trigger).bind(id).bind(to_json(&delivery)).execute(&self.db.write).await?;
            }
        }
        Ok(())
    }
}
