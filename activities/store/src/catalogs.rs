//! What is known of each server: its tools as last seen, and the classifier's verdicts.

use abide_dispatch::mcp_store::ServerKey;
use abide_proto::{
    catalog::{Catalog, Verdicts},
    id::Digest,
};
use sqlx::types::Text;

use crate::{Result, Store, content::Packed, from_json, sql, sql::LockScope, to_json, transaction::Tx};

impl Store {
    pub async fn catalog(&self, server: &ServerKey) -> Result<Option<Catalog>> {
        let select = sql::query_scalar("SELECT content FROM catalogs WHERE org = $1 AND server = $2");
        match select.bind(&server.org).bind(&server.slug).fetch_optional(&self.db.read).await? {
            Some(Text::<Digest>(content)) => self.content(&content).await.map(Some),
            None => Ok(None),
        }
    }

    /// Keeps the catalog of a server that has none. Only a connect replaces one, so that it can say what changed.
    pub async fn backfill_catalog(&self, server: &ServerKey, catalog: &Catalog) -> Result<()> {
        let packed = self.pack(catalog).await?;
        let mut tx = self.begin(LockScope::Organisation(&server.org)).await?;
        let content = tx.put(&packed).await?;
        let insert = sql::query("INSERT INTO catalogs VALUES ($1, $2, $3) ON CONFLICT (org, server) DO NOTHING");
        insert.bind(&server.org).bind(&server.slug).bind(Text(content)).execute(tx.db()).await?;
        tx.commit().await
    }

    pub async fn verdicts(&self, server: &ServerKey) -> Result<Verdicts> {
        let select = sql::query_as("SELECT fingerprint, verdict FROM verdicts WHERE org = $1 AND server = $2");
        let rows: Vec<(Text<Digest>, String)> =
            select.bind(&server.org).bind(&server.slug).fetch_all(&self.db.read).await?;
        rows.into_iter().map(|(fingerprint, verdict)| Ok((fingerprint.0, from_json(verdict)?))).collect()
    }

    /// Stores verdicts. An earlier verdict on a definition is replaced only if the classifier had failed.
    pub async fn save_verdicts(&self, server: &ServerKey, verdicts: &Verdicts) -> Result<()> {
        let mut tx = self.begin(LockScope::Organisation(&server.org)).await?;
        for (fingerprint, verdict) in verdicts {
            let upsert = r#"INSERT INTO verdicts VALUES ($1, $2, $3, $4)
                            ON CONFLICT (org, server, fingerprint) DO UPDATE SET verdict = $4 WHERE verdicts.verdict = '"failed"'"#;
            sql::query(upsert)
                .bind(&server.org)
                .bind(&server.slug)
                .bind(Text(fingerprint))
                .bind(to_json(verdict))
                .execute(tx.db())
                .await?;
        }
        tx.commit().await
    }
}

impl Tx<'_> {
    /// Replaces the catalog, and deletes the verdicts on definitions that it no longer has.
    pub async fn replace_catalog(&mut self, server: &ServerKey, catalog: &Catalog, packed: &Packed) -> Result<()> {
        let content = self.put(packed).await?;
        let upsert =
            sql::query("INSERT INTO catalogs VALUES ($1, $2, $3) ON CONFLICT (org, server) DO UPDATE SET content = $3");
        upsert.bind(&server.org).bind(&server.slug).bind(Text(content)).execute(self.db()).await?;
        let live: std::collections::BTreeSet<_> = catalog.tools.iter().map(|tool| tool.fingerprint()).collect();
        let select = sql::query_scalar("SELECT fingerprint FROM verdicts WHERE org = $1 AND server = $2");
        for Text(fingerprint) in select.bind(&server.org).bind(&server.slug).fetch_all(self.db()).await? {
            if !live.contains::<Digest>(&fingerprint) {
                let delete = sql::query("DELETE FROM verdicts WHERE org = $1 AND server = $2 AND fingerprint = $3");
                delete.bind(&server.org).bind(&server.slug).bind(Text(fingerprint)).execute(self.db()).await?;
            }
        }
        Ok(())
    }

    pub async fn forget_server(&mut self, org: &str, slug: &str) -> Result<()> {
        for delete in [
            "DELETE FROM catalogs WHERE org = $1 AND server = $2",
            "DELETE FROM verdicts WHERE org = $1 AND (server = $2 OR substr(server, 1, length($2) + 1) = $2 || ' ')",
            "DELETE FROM logins WHERE org = $1 AND (server = $2 OR substr(server, 1, length($2) + 1) = $2 || ' ')",
            "DELETE FROM pending_logins WHERE org = $1 AND server = $2",
        ] {
            sql::query(delete).bind(org).bind(slug).execute(self.db()).await?;
        }
        Ok(())
    }
}
