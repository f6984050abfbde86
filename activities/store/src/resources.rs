//! Applied documents and their versions.

use std::path::{Path, PathBuf};

use abide_documents::{Document, Kind, Spec, plugin::PLUGIN_LABEL};
use abide_proto::{
    names::{did_you_mean, slugify},
    placeholders::Values,
};
use abide_rules::resources::{Change, VersionContent, next_version};
use sqlx::types::Text;
use uuid::Uuid;

use crate::{Error, OutboxMessage, Result, Store, from_json, sql, sql::LockScope, to_json, transaction::Tx};

/// The current version of a resource.
pub struct Resource {
    pub id: String,
    pub version: u32,
    pub origin: PathBuf,
    /// The document, without its secrets' values.
    pub document: Document,
    secrets: Vec<u8>,
}

/// What applying one document has done.
#[derive(Debug)]
pub struct Applied {
    pub org: String,
    pub kind: Kind,
    pub slug: String,
    pub id: String,
    pub version: u32,
    pub change: Change,
}

type Row = (String, i64, String, String, Vec<u8>);

const SELECT: &str = "SELECT r.id, r.version, v.origin, v.document, r.secrets
                      FROM resources r JOIN resource_versions v ON v.resource_id = r.id AND v.version = r.version
                      WHERE r.org = $1 AND r.kind = $2 AND r.slug BETWEEN $3 AND $4 ORDER BY r.slug";

fn resource((id, version, origin, document, secrets): Row) -> Result<Resource> {
    Ok(Resource { id, version: version as u32, origin: origin.into(), document: from_json(document)?, secrets })
}

impl Store {
    /// Upserts all the documents, each with the folder that it came from, or none of them.
    pub async fn apply(&self, org: &str, documents: Vec<(Document, String)>, by: &str) -> Result<Vec<Applied>> {
        // A budget has to cover the runs of earlier releases from the moment that it is applied.
        if documents.iter().any(|(document, _)| matches!(document.spec, Spec::Organization(_))) {
            Box::pin(self.tag_older_runs()).await?;
        }
        let mut record_checks = Vec::new();
        for (document, _) in &documents {
            record_checks.push(
                self.check_records_without_lock(document.metadata.org.as_deref().unwrap_or(org), document).await?,
            );
        }
        let is_in_org = |document: &Document| document.metadata.org.as_deref().is_none_or(|own| own == org);
        let stays_in_org = documents.iter().all(|(document, _)| is_in_org(document));
        let scope = if stays_in_org { LockScope::Organisation(org) } else { LockScope::Store };
        let mut tx = self.begin(scope).await?;
        let mut applied = Vec::new();
        for ((document, origin), record_check) in documents.into_iter().zip(record_checks) {
            let own = document.metadata.org.as_deref().unwrap_or(org);
            let old = tx.resource(own, document.kind(), &document.metadata.slug).await?;
            tx.require_unmanaged(old.as_ref().map_or(&document, |old| &old.document)).await?;
            tx.require_unmanaged(&document).await?;
            let done = tx.upsert(org, document.clone(), &origin, by).await?;
            if let Spec::Datastore(spec) = &document.spec {
                tx.change_schema(&done.id, old, spec, record_check).await?;
            }
            if let Spec::Organization(spec) = &document.spec {
                tx.save_budgets(&done.org, &done.id, &done.slug, spec).await?;
            }
            applied.push(done);
        }
        tx.commit().await?;
        Ok(applied)
    }

    pub async fn resources(&self, org: &str, kind: Kind) -> Result<Vec<Resource>> {
        self.resources_between(org, kind, "", &"z".repeat(64)).await
    }

    pub async fn find_resource(&self, org: &str, kind: Kind, name: &str) -> Result<Option<Resource>> {
        let slug = slugify(name);
        Ok(self.resources_between(org, kind, &slug, &slug).await?.pop())
    }

    pub async fn resource(&self, org: &str, kind: Kind, name: &str) -> Result<Resource> {
        match self.find_resource(org, kind, name).await? {
            Some(resource) => Ok(resource),
            None => {
                let known = self.resources(org, kind).await?;
                let hint = did_you_mean(name, known.iter().map(|resource| resource.document.metadata.slug.as_str()));
                let hint = hint.unwrap_or_else(|| "; add it with `abide apply -f FILE`".into());
                Err(Error::NotFound(format!("there is no {kind} `{name}` in the organisation `{org}`{hint}")))
            }
        }
    }

    pub async fn resource_by_id(&self, id: Uuid) -> Result<Option<Resource>> {
        let select = sql::query_as("SELECT org, kind, slug FROM resources WHERE id = $1").bind(Text(id));
        match select.fetch_optional(&self.db.read).await? {
            Some::<(String, Text<Kind>, String)>((org, kind, slug)) => self.find_resource(&org, kind.0, &slug).await,
            None => Ok(None),
        }
    }

    /// Returns the resource's versions, the newest first.
    pub async fn versions(&self, resource: &Resource) -> Result<Vec<Document>> {
        let select =
            sql::query_scalar("SELECT document FROM resource_versions WHERE resource_id = $1 ORDER BY version DESC");
        select
            .bind(&resource.id)
            .fetch_all(&self.db.read)
            .await?
            .into_iter()
            .map(|json: String| from_json(json))
            .collect()
    }

    /// Returns the document with its secrets' values.
    pub fn reveal(&self, resource: &Resource) -> Result<Document> {
        let mut document = resource.document.clone();
        document.fill_secrets(&self.key.open(&resource.id, &resource.secrets)?);
        Ok(document)
    }

    /// Deletes a resource. Runs that have frozen it go on. A server's verdicts and its login are deleted with it.
    pub async fn delete_resource(&self, resource: &Resource) -> Result<()> {
        let scope = resource.document.metadata.org.as_deref().map_or(LockScope::Store, LockScope::Organisation);
        let mut tx = self.begin(scope).await?;
        tx.require_unmanaged(&resource.document).await?;
        tx.remove(resource).await?;
        tx.commit().await
    }

    async fn resources_between(&self, org: &str, kind: Kind, first: &str, last: &str) -> Result<Vec<Resource>> {
        let select = sql::query_as(SELECT).bind(org).bind(Text(kind)).bind(first).bind(last);
        select.fetch_all(&self.db.read).await?.into_iter().map(resource).collect()
    }
}

impl Tx<'_> {
    pub async fn resource(&mut self, org: &str, kind: Kind, slug: &str) -> Result<Option<Resource>> {
        let select = sql::query_as(SELECT).bind(org).bind(Text(kind)).bind(slug).bind(slug);
        select.fetch_optional(self.db()).await?.map(resource).transpose()
    }

    pub async fn resources(&mut self, org: &str, kind: Kind) -> Result<Vec<Resource>> {
        let select = sql::query_as(SELECT).bind(org).bind(Text(kind)).bind("").bind("z".repeat(64));
        select.fetch_all(self.db()).await?.into_iter().map(resource).collect()
    }

    pub async fn remove(&mut self, resource: &Resource) -> Result<()> {
        if resource.document.kind() == Kind::Datastore {
            self.require_no_records(resource).await?;
        }
        sql::query("DELETE FROM resources WHERE id = $1").bind(&resource.id).execute(self.db()).await?;
        if resource.document.timetable().is_some() {
            self.enqueue(&resource.id, OutboxMessage::Schedule).await?;
        }
        if let (Kind::McpServer | Kind::Toolset, Some(org)) =
            (resource.document.kind(), &resource.document.metadata.org)
        {
            self.forget_server(org, &resource.document.metadata.slug).await?;
        }
        Ok(())
    }

    pub async fn upsert(&mut self, org: &str, mut document: Document, origin: &str, by: &str) -> Result<Applied> {
        let org = document.metadata.org.get_or_insert_with(|| org.to_owned()).clone();
        let kind = document.kind();
        let slug = document.metadata.slug.clone();
        let current = self.resource(&org, kind, &slug).await?;
        // Tools' names, catalogs and logins go by the slug alone.
        let rival = match kind {
            Kind::McpServer => Some(Kind::Toolset),
            Kind::Toolset => Some(Kind::McpServer),
            _ => None,
        };
        if let Some(rival) = rival
            && self.resource(&org, rival, &slug).await?.is_some()
        {
            return Err(Error::Refused(format!(
                "there is a {rival} `{slug}`, and a toolset and a server cannot share a name; rename one, or delete the {rival}"
            )));
        }
        // If the key is lost, applying the secrets again is the way back.
        let kept: Option<Values> = current.as_ref().and_then(|old| self.store.key.open(&old.id, &old.secrets).ok());

        // What `abide get` prints has no secret values, and can be applied again.
        if let (Spec::Environment(_), Some(kept)) = (&document.spec, &kept) {
            document.fill_secrets(kept);
        }
        if let Spec::Environment(environment) = &document.spec
            && let Some((key, _)) = environment.data.iter().find(|(_, entry)| entry.value.is_none())
        {
            return Err(Error::Refused(format!(
                "the secret `{key}` of the Environment `{slug}` has no value yet; give it `value`"
            )));
        }
        let secrets = document.take_secrets();

        let has_schedule =
            document.timetable().is_some() || current.as_ref().is_some_and(|old| old.document.timetable().is_some());
        let current_version = current.as_ref().map(|old| {
            (old.version, VersionContent { document: &old.document, origin: &old.origin, secrets: kept.as_ref() })
        });
        let applied = VersionContent { document: &document, origin: Path::new(origin), secrets: Some(&secrets) };
        let (version, change) = next_version(current_version, applied);
        let id = current.map_or_else(|| Uuid::new_v4().to_string(), |old| old.id);
        if change == Change::Unchanged {
            return Ok(Applied { org, kind, slug, id, version, change });
        }
        sql::query("INSERT INTO resources VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (id) DO UPDATE SET version = $5, secrets = $6, plugin_id = $7")
            .bind(&id)
            .bind(&org)
            .bind(Text(kind))
            .bind(&slug)
            .bind(i64::from(version))
            .bind(self.store.key.seal(&id, &secrets)).bind(document.metadata.labels.get(PLUGIN_LABEL))
            .execute(self.db())
            .await?;
        sql::query("INSERT INTO resource_versions VALUES ($1, $2, $3, $4, $5, (SELECT now FROM clock))")
            .bind(&id)
            .bind(i64::from(version))
            .bind(to_json(&document))
            .bind(origin)
            .bind(by)
            .execute(self.db())
            .await?;
        self.save_approver_pins(&id, &org, &document).await?;
        if has_schedule {
            self.enqueue(&id, OutboxMessage::Schedule).await?;
        }
        Ok(Applied { org, kind, slug, id, version, change })
    }
}
