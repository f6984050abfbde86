//! Deletes the content that nothing needs.
//!
//! Workers go on meanwhile, so content is deleted in two steps. The column `condemned_at` holds the mark that
//! [`abide_rules::retention`] describes.

use std::{collections::HashSet, time::Duration};

use abide_proto::{access::GarbageReport, id::Digest};
use abide_rules::retention::{ContentAction, ContentUse};
use futures::TryStreamExt;
use object_store::{ObjectMeta, ObjectStoreExt};
use sqlx::types::Text;

use crate::{Result, Store, content::object_path, error::blob_error, sql, sql::LockScope};

/// An object is written before its row, so a sweep leaves one without a row alone for this long.
const ORPHANED_AFTER: Duration = Duration::from_secs(24 * 3600);
/// An erasure waits this long for the row of such an object.
const WAIT_FOR_ROW: Duration = Duration::from_secs(10);
/// This is for a writer that has stored a large object, and has yet to begin its transaction.
const WAIT_FOR_WRITERS: Duration = Duration::from_secs(1);
const MARKS_PER_TRANSACTION: usize = 500;

/// All the content of the store, and what is known of its use.
struct Inventory {
    contents: Vec<(Digest, ContentUse)>,
    stored: HashSet<Digest>,
    needed: HashSet<Digest>,
    /// A small file that was both scanned and published is in its row and also here.
    in_objects: HashSet<Digest>,
    /// What a crash may have left: content without a row, and plugins' uploads.
    objects_without_row: Vec<ObjectMeta>,
}

impl Store {
    /// Marks unused content, and deletes what has been marked for the grace period.
    pub(crate) async fn sweep_content(&self, grace: Duration, dry_run: bool, swept: &mut GarbageReport) -> Result<()> {
        // The time is read before the search, so that the grace period is over when the search begins.
        let began = self.now().await?;
        let inventory = self.take_inventory().await?;
        if !dry_run {
            self.correct_marks(&inventory).await?;
        }
        for (digest, content) in &inventory.contents {
            match content.action(grace.as_millis() as i64, began) {
                ContentAction::Keep => {}
                ContentAction::WaitForGracePeriod => swept.set_aside += 1,
                ContentAction::Delete { .. } if dry_run => swept.contents += 1,
                ContentAction::Delete { marked_by } => {
                    self.remove_content(&inventory, digest, marked_by, swept).await?
                }
            }
        }
        if dry_run {
            return Ok(());
        }
        let old = jiff::Timestamp::now() - ORPHANED_AFTER;
        for object in &inventory.objects_without_row {
            if object.last_modified.timestamp() < old.as_second() {
                self.remove_object(&object.location).await?;
            }
        }
        self.remove_unpacked_plugins(&inventory).await
    }

    /// Deletes all unused content now, and then takes what was deleted out of a local database's files.
    ///
    /// It is all of it, because nothing tells whose it was: a task's earlier state, for example, has no reference left.
    pub async fn erase_unused_content(&self) -> Result<()> {
        let _only_erasure = self.erasure.lock().await;
        let inventory = self.take_inventory().await?;
        self.correct_marks(&inventory).await?;
        let marked_by = self.now().await?;
        let Inventory { objects_without_row: mut orphans, .. } = { inventory };
        orphans.retain(|object| digest_of(object).is_some());
        tokio::time::sleep(if orphans.is_empty() { WAIT_FOR_WRITERS } else { WAIT_FOR_ROW }).await;
        self.db.await_transactions_before(self.now().await?).await?;

        // A hold is read before the references, since the reference follows the hold.
        let held = self.held_content().await?;
        let inventory = self.take_inventory().await?;
        for (digest, content) in &inventory.contents {
            if !content.is_referenced && !held.contains(digest) {
                self.remove_content(&inventory, digest, marked_by, &mut GarbageReport::default()).await?;
            }
        }
        for object in &inventory.objects_without_row {
            if orphans.contains(object) && digest_of(object).is_some_and(|digest| !held.contains(&digest)) {
                self.remove_object(&object.location).await?;
            }
        }
        self.db.scrub_files().await
    }

    async fn now(&self) -> Result<i64> {
        sql::query_scalar("SELECT now FROM clock").fetch_one(&self.db.read).await
    }

    async fn take_inventory(&self) -> Result<Inventory> {
        let mut marks = Vec::new();
        let select = sql::query_as::<(Text<Digest>, Option<i64>)>("SELECT digest, condemned_at FROM contents");
        select.for_each(&self.db.read, |row| marks.push(row)).await?;
        let stored: HashSet<_> = marks.iter().map(|(digest, _)| digest.0.clone()).collect();
        let needed = self.needed(&stored).await?;
        let with_use = |(Text(digest), marked_unused_at)| {
            let is_referenced = needed.contains(&digest);
            (digest, ContentUse { is_referenced, marked_unused_at })
        };
        let contents = marks.into_iter().map(with_use).collect();

        let mut in_objects = HashSet::new();
        let mut objects_without_row = Vec::new();
        let mut objects = self.objects.list(None);
        while let Some(object) = objects.try_next().await.map_err(blob_error)? {
            match digest_of(&object) {
                Some(digest) if stored.contains(&digest) => _ = in_objects.insert(digest),
                Some(_) => objects_without_row.push(object),
                None if object.location.as_ref().starts_with("upload-") => objects_without_row.push(object),
                None => {}
            }
        }
        Ok(Inventory { contents, stored, needed, in_objects, objects_without_row })
    }

    async fn correct_marks(&self, inventory: &Inventory) -> Result<()> {
        let wrong: Vec<_> = inventory.contents.iter().filter(|(_, content)| content.has_wrong_mark()).collect();
        for batch in wrong.chunks(MARKS_PER_TRANSACTION) {
            let mut tx = self.begin(LockScope::Rows).await?;
            for (digest, content) in batch {
                // A row that a writer has locked is passed over, so that the two cannot deadlock.
                let update = sql::query(
                    "UPDATE contents SET condemned_at = CASE WHEN $2 THEN NULL ELSE (SELECT now FROM clock) END
                     WHERE digest IN (SELECT digest FROM contents WHERE digest = $1",
                );
                let update = update.push(self.db.write.skip_locked()).push(")");
                update.bind(Text(digest)).bind(content.is_referenced).defer(tx.db()).await?;
            }
            tx.commit().await?;
        }
        Ok(())
    }

    /// The object is deleted while the row is locked, so that a writer who stores it again comes afterwards.
    async fn remove_content(
        &self,
        inventory: &Inventory,
        digest: &Digest,
        marked_by: i64,
        swept: &mut GarbageReport,
    ) -> Result<()> {
        let mut tx = self.begin(LockScope::Rows).await?;
        let delete = sql::query_scalar(
            "DELETE FROM contents WHERE digest = $1 AND condemned_at <= $2 RETURNING CAST(length(zstd) AS BIGINT)",
        );
        let Some::<Option<i64>>(inline) = delete.bind(Text(digest)).bind(marked_by).fetch_optional(tx.db()).await?
        else {
            return Ok(());
        };
        swept.contents += 1;
        swept.bytes += match inline {
            Some(size) => size as u64,
            None => match self.objects.head(&object_path(digest)).await {
                Err(object_store::Error::NotFound { .. }) => 0,
                found => found.map_err(blob_error)?.size,
            },
        };
        if inline.is_none() || inventory.in_objects.contains(digest) {
            self.remove_object(&object_path(digest)).await?;
        }
        tx.commit().await
    }

    /// Removes the unpacked plugins on this machine that nothing needs.
    async fn remove_unpacked_plugins(&self, Inventory { stored, needed, .. }: &Inventory) -> Result<()> {
        let inside = |folder: &std::path::Path| std::fs::read_dir(folder).into_iter().flatten().flatten();
        for package in inside(&self.unpacked).flat_map(|org| inside(&org.path())).collect::<Vec<_>>() {
            if package
                .file_name()
                .to_string_lossy()
                .parse()
                .is_ok_and(|digest| stored.contains(&digest) && !needed.contains(&digest))
            {
                tokio::fs::remove_dir_all(package.path()).await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn remove_object(&self, path: &object_store::path::Path) -> Result<()> {
        match self.objects.delete(path).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(blob_error(error)),
        }
    }
}

fn digest_of(object: &ObjectMeta) -> Option<Digest> {
    let digest = object.location.as_ref().replace('/', "").parse().ok()?;
    if object_path(&digest) == object.location { Some(digest) } else { None }
}
