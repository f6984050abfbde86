//! Opens a store: one machine's, or one that many workers share.

use std::{path::Path, sync::Arc};

use object_store::{ObjectStore, ObjectStoreExt, aws::AmazonS3Builder, local::LocalFileSystem};
use uuid::Uuid;

use crate::{Error, Keys, Result, Store, error::blob_error, live::UpdateChannels, postgres_notify, s3, sql};

/// This blob holds the id of the store that the others belong to.
pub(crate) const BLOB_MARKER: &str = "store";

/// Where a store keeps its data.
pub struct StoreLocation<'a> {
    /// What is not named below is in this folder, as are the plugins that this machine has unpacked.
    pub home: &'a Path,
    /// A `postgres://` URL. Without one, the database is SQLite.
    pub database_url: Option<&'a str>,
    /// `s3://BUCKET/PREFIX`, with the `AWS_*` variables, or `file:///FOLDER`.
    pub blob_url: Option<&'a str>,
}

impl<'a> StoreLocation<'a> {
    pub fn local(home: &'a Path) -> Self {
        Self { home, database_url: None, blob_url: None }
    }
}

impl Store {
    /// Opens the store, and creates or migrates it if that is needed.
    pub async fn open(place: StoreLocation<'_>, keys: Keys) -> Result<Self> {
        let objects = objects(&place)?;
        let db = match place.database_url {
            Some(url) => sql::Pools::postgres(url).await?,
            None => sql::Pools::sqlite(&place.home.join("abide.db")).await?,
        };
        let live = match &db.read {
            sql::Pool::Postgres(pool) => postgres_notify::start(pool.clone()),
            _ => Arc::new(UpdateChannels::default()),
        };
        let store = Self {
            db,
            objects,
            unpacked: place.home.join("plugins").into(),
            worker_locks: place.home.join("workers").into(),
            key: Arc::new(keys),
            login_pages: Arc::default(),
            live,
            content_holder: None,
            erasure: Arc::default(),
            last_stall: Arc::default(),
            last_lease_stall: Arc::default(),
        };
        store.adopt_digest_key(place.database_url.is_some()).await?;
        store.replace_rounded_record_keys().await?;
        if place.blob_url.is_some() {
            store.require_own_blobs().await?;
        }
        Ok(store)
    }

    /// Returns the store's id, which is the same for every worker that shares it.
    pub async fn id(&self) -> Result<String> {
        self.first_setting("id", &Uuid::new_v4().to_string()).await
    }

    /// Sets the setting unless some worker has done so, and returns its value.
    pub(crate) async fn first_setting(&self, name: &str, value: &str) -> Result<String> {
        if let Some(known) = self.setting(name).await? {
            return Ok(known);
        }
        let upsert = sql::query_scalar(
            "INSERT INTO settings VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = settings.value RETURNING value",
        );
        upsert.bind(name).bind(value).fetch_one(&self.db.write).await
    }

    /// A worker with other blobs would find content missing, and a sweep would delete another store's.
    async fn require_own_blobs(&self) -> Result<()> {
        let marker = object_store::path::Path::from(BLOB_MARKER);
        let id = self.id().await?;
        // This is read before the marker, since it is set only after the marker is written.
        let is_marked = self.setting("blobs_marked").await?.is_some();
        match self.objects.get(&marker).await {
            Ok(found) => {
                if found.bytes().await.map_err(blob_error)? != id.as_bytes() {
                    return Err(foreign_blobs());
                }
            }
            Err(object_store::Error::NotFound { .. }) if !is_marked => {
                drop(self.objects.put(&marker, id.into()).await.map_err(blob_error)?)
            }
            Err(object_store::Error::NotFound { .. }) => return Err(foreign_blobs()),
            Err(error) => return Err(blob_error(error)),
        }
        self.set_setting("blobs_marked", "true").await
    }
}

pub(crate) fn foreign_blobs() -> Error {
    Error::Refused(
        "ABIDE_BLOB_URL is not where this database has its blobs; give each database one place of its own".into(),
    )
}

pub(crate) fn objects(place: &StoreLocation<'_>) -> Result<Arc<dyn ObjectStore>> {
    let folder = match place.blob_url.map(|url| url.split_once("://")) {
        None => place.home.join("blobs"),
        Some(Some(("file", folder))) if folder.starts_with('/') => folder.into(),
        Some(Some(("s3", location))) => return s3::open(AmazonS3Builder::from_env(), location).map_err(blob_error),
        Some(_) => {
            return Err(Error::Refused("ABIDE_BLOB_URL must be like s3://BUCKET/PREFIX or file:///FOLDER".into()));
        }
    };
    std::fs::create_dir_all(&folder)?;
    Ok(Arc::new(LocalFileSystem::new_with_prefix(folder).map_err(blob_error)?.with_fsync(true)))
}
