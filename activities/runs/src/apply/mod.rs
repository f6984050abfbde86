//! Applies documents. Either all of a batch are stored, or none is.

mod approver_checks;
mod channel_warnings;
mod checks;
mod former_numbers;
mod openapi_documents;
mod trigger_checks;

use abide_documents::{Diagnostic, LocatedDocument, Severity};
use abide_proto::id::Digest;
use abide_store::Applied;

pub use self::approver_checks::{RuleFinding, check_approver_rules};
use self::{
    approver_checks::approver_diagnostics,
    channel_warnings::channel_warnings,
    checks::{absent_references, foreign_content, missing_stored_values, refused_task_queue},
    former_numbers::added_former_numbers,
    openapi_documents::{OpenApiDocuments, read_operations},
    trigger_checks::{unreachable_trigger, unusable_trigger_secret},
};
use crate::{Result, Runs};

/// What has been read from the files of one request.
#[derive(Default)]
pub struct DocumentBatch {
    pub documents: Vec<LocatedDocument>,
    /// For each document, the folder where its relative paths start.
    pub folders: Vec<String>,
    /// The contents of the skills' files.
    pub blobs: Vec<Vec<u8>>,
    pub openapi_documents: OpenApiDocuments,
    pub errors: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
}

pub struct ApplyOutcome {
    /// It is empty if the diagnostics are errors.
    pub applied: Vec<Applied>,
    pub diagnostics: Vec<Diagnostic>,
}

impl Runs {
    /// `org` is for the documents that name none. `receives_webhooks` says whether webhooks can arrive.
    pub async fn apply(
        &self,
        org: &str,
        batch: DocumentBatch,
        by: &str,
        receives_webhooks: bool,
    ) -> Result<ApplyOutcome> {
        let store = &self.store;
        let DocumentBatch { documents: read, folders, blobs, openapi_documents, mut errors, mut warnings } = batch;
        let mut documents = Vec::new();
        for (located, folder) in read.into_iter().zip(&folders) {
            let (located, diagnostic) = read_operations(store, org, located, folder, &openapi_documents).await?;
            documents.push(located);
            match diagnostic {
                Some(error) if error.severity == Severity::Error => errors.push(error),
                warning => warnings.extend(warning),
            }
        }
        errors.extend(abide_documents::duplicates(&documents, org));
        if errors.is_empty() {
            let uploaded = blobs.iter().map(|blob| Digest::of_bytes(blob).to_string()).collect();
            store.holding_for(abide_store::ContentHolder::Documents).put_blobs(blobs).await?;
            for located in &documents {
                let org = located.document.metadata.org.as_deref().unwrap_or(org);
                errors.extend(foreign_content(store, org, located, &uploaded).await?);
                errors.extend(missing_stored_values(store, org, &documents, located).await?);
                errors.extend(unusable_trigger_secret(store, org, &documents, located).await?);
                errors.extend(refused_task_queue(&self.task_queues, org, located));
                for diagnostic in approver_diagnostics(store, org, located, by).await? {
                    match diagnostic.severity {
                        Severity::Error => errors.push(diagnostic),
                        Severity::Warning => warnings.push(diagnostic),
                    }
                }
                errors.extend(added_former_numbers(store, org, located).await?);
            }
        }
        if !errors.is_empty() {
            return Ok(ApplyOutcome { applied: Vec::new(), diagnostics: errors });
        }

        let stored = documents.iter().map(|located| located.document.clone()).zip(folders);
        let applied = store.apply(org, stored.collect(), by).await?;
        for (located, applied) in documents.iter().zip(&applied) {
            warnings.extend(absent_references(store, &applied.org, located).await?);
            warnings.extend(channel_warnings(store, &applied.org, located, receives_webhooks).await?);
            warnings.extend(unreachable_trigger(located, receives_webhooks));
        }
        Ok(ApplyOutcome { applied, diagnostics: warnings })
    }
}
