//! Stores the progress of the connect workflow.

use abide_dispatch::mcp_store::ServerKey;
use abide_documents::{McpServerSpec, variables::Variables};
use abide_proto::{
    catalog::{Catalog, ConnectReport},
    failure::{Code, Failure},
    id::{ConnectId, Digest},
    tool::ToolDefinition,
};
use abide_rules::plan::Frozen;
use serde::{Deserialize, Serialize};
use sqlx::types::Text;

use crate::{Error, OutboxMessage, Result, Store, from_json, mint, sql, sql::LockScope, to_json};

/// What the connect workflow needs to reach a server and to classify its tools.
#[derive(Serialize, Deserialize)]
pub struct ConnectRequest {
    pub org: String,
    pub server: Frozen<McpServerSpec>,
    pub variables: Variables,
    pub model: Option<String>,
    /// Who connects. A server with a login for each user is reached with theirs.
    #[serde(default)]
    pub login_user: Option<String>,
}

impl ConnectRequest {
    pub fn key(&self) -> ServerKey {
        ServerKey { org: self.org.clone(), slug: self.server.slug.clone() }
    }
}

/// The tools that a server has listed.
#[derive(Serialize, Deserialize)]
pub struct Discovery {
    pub catalog: Catalog,
    /// The tools without a verdict. They are stored, so that a batch's number means the same to every attempt.
    #[serde(rename = "unjudged")]
    pub unclassified: Vec<ToolDefinition>,
}

impl Store {
    pub async fn create_connect(&self, request: &ConnectRequest) -> Result<ConnectId> {
        let id: ConnectId = mint();
        let mut tx = self.begin(LockScope::Organisation(&request.org)).await?;
        sql::query("DELETE FROM connects WHERE request IS NULL AND created_at < (SELECT now FROM clock) - 86400000")
            .execute(tx.db())
            .await?;
        let insert =
            sql::query("INSERT INTO connects (id, request, created_at) VALUES ($1, $2, (SELECT now FROM clock))");
        insert.bind(Text(id)).bind(self.key.seal(&id.to_string(), request)).execute(tx.db()).await?;
        tx.enqueue(id, OutboxMessage::Connect).await?;
        tx.commit().await?;
        Ok(id)
    }

    /// Fails with `Stopped` once the connect has ended.
    pub async fn connect_request(&self, id: ConnectId) -> Result<ConnectRequest> {
        let select = sql::query_scalar("SELECT request FROM connects WHERE id = $1").bind(Text(id));
        let sealed: Option<Option<Vec<u8>>> = select.fetch_optional(&self.db.read).await?;
        let sealed = sealed.ok_or_else(|| Error::NotFound(format!("this store has no connect {id}")))?;
        self.key.open(&id.to_string(), &sealed.ok_or(Error::Stopped)?)
    }

    pub async fn discovery(&self, id: ConnectId) -> Result<Option<Discovery>> {
        let select = sql::query_scalar("SELECT discovery FROM connects WHERE id = $1").bind(Text(id));
        match select.fetch_optional(&self.db.read).await?.flatten() {
            Some(Text::<Digest>(content)) => self.content(&content).await.map(Some),
            None => Ok(None),
        }
    }

    /// Stores the discovery, unless an earlier attempt has stored one.
    pub async fn save_discovery(&self, id: ConnectId, discovery: &Discovery) -> Result<()> {
        let packed = self.pack(discovery).await?;
        let mut tx = self.begin(LockScope::Rows).await?;
        let content = tx.put(&packed).await?;
        sql::query("UPDATE connects SET discovery = $2 WHERE id = $1 AND discovery IS NULL")
            .bind(Text(id))
            .bind(Text(content))
            .execute(tx.db())
            .await?;
        tx.commit().await
    }

    /// Keeps what went wrong, for the conclusion: why discovery failed, or why a batch has no verdicts.
    pub async fn note_connect_failure(&self, id: ConnectId, failure: &Failure) -> Result<()> {
        let update = sql::query("UPDATE connects SET trouble = $2 WHERE id = $1 AND request IS NOT NULL");
        update.bind(Text(id)).bind(to_json(failure)).execute(&self.db.write).await?;
        Ok(())
    }

    pub async fn connect_failure(&self, id: ConnectId) -> Result<Option<Failure>> {
        let select = sql::query_scalar("SELECT trouble FROM connects WHERE id = $1").bind(Text(id));
        let failure: Option<Option<String>> = select.fetch_optional(&self.db.read).await?;
        failure.flatten().map(from_json).transpose()
    }

    /// Ends the connect, and deletes its variables. Without findings it has failed. A second call changes nothing.
    pub async fn conclude_connect(
        &self,
        id: ConnectId,
        findings: Option<(&ServerKey, &Catalog, &ConnectReport)>,
    ) -> Result<()> {
        let packed = match findings {
            Some((_, catalog, report)) => Some((self.pack(catalog).await?, self.pack(report).await?)),
            None => None,
        };
        let scope = findings.map_or(LockScope::Rows, |(server, ..)| LockScope::Organisation(&server.org));
        let mut tx = self.begin(scope).await?;
        let end = sql::query("UPDATE connects SET request = NULL WHERE id = $1 AND request IS NOT NULL").bind(Text(id));
        if end.execute(tx.db()).await?.rows_affected() == 1
            && let Some(((server, catalog, _), (packed_catalog, report))) = findings.zip(packed)
        {
            tx.replace_catalog(server, catalog, &packed_catalog).await?;
            let report = tx.put(&report).await?;
            sql::query("UPDATE connects SET report = $2 WHERE id = $1")
                .bind(Text(id))
                .bind(Text(report))
                .execute(tx.db())
                .await?;
        }
        tx.commit().await
    }

    /// Returns `None` until the connect has ended.
    pub async fn connect_outcome(&self, id: ConnectId) -> Result<Option<Result<ConnectReport, Failure>>> {
        let select = sql::query_scalar("SELECT report FROM connects WHERE id = $1 AND request IS NULL").bind(Text(id));
        Ok(match select.fetch_optional(&self.db.read).await? {
            None => None,
            Some(Some(Text::<Digest>(report))) => Some(Ok(self.content(&report).await?)),
            Some(None) => Some(Err(self
                .connect_failure(id)
                .await?
                .unwrap_or(Code::Internal.because("Temporal ended the connect early")))),
        })
    }

    /// Lists some connects that have not ended, and that Temporal has been told of. They are picked at random, so that those
    /// which stay open hide no others.
    pub async fn connects_in_temporal(&self) -> Result<Vec<ConnectId>> {
        let select = "SELECT id FROM connects c WHERE request IS NOT NULL AND NOT EXISTS (SELECT 1 FROM outbox WHERE workflow_id = c.id) ORDER BY random() LIMIT 10";
        Ok(sql::query_scalar(select).fetch_all(&self.db.read).await?.into_iter().map(|Text(id)| id).collect())
    }
}
