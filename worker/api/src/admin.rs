//! Pages through the audit log, and collects the store's garbage.

use std::sync::OnceLock;

use abide_api::*;
use abide_proto::access::GarbageReport;
use abide_store::SweepOptions;

use super::{Api, Result, duration};

impl Api {
    pub(super) async fn audit_page(&self, request: ListAuditRequest) -> Result<ListAuditResponse> {
        let page = Page::read("audit", request.limit, request.cursor.as_deref())?;
        let entries = self.store.audit_log(&request.org, page.after, page.fetch_limit()).await?;
        let (entries, next_cursor) = page.cut(entries, |entry| entry.seq);
        Ok(ListAuditResponse { entries: entries.into_api(), next_cursor })
    }

    pub(super) async fn collect_garbage(&self, request: CollectGarbageRequest) -> Result<GarbageReport> {
        let sweep = SweepOptions {
            org: if request.all_orgs { None } else { Some(request.org) },
            keep: request.keep_seconds.map(duration),
            grace: duration(request.grace_seconds),
            dry_run: request.dry_run,
        };
        // After one error Temporal is not asked again, since each request to one that hangs takes seconds.
        let error = &OnceLock::new();
        let may_be_open = |workflow| async move {
            error.get().is_some()
                || self.temporal.is_workflow_open(workflow).await.unwrap_or_else(|status| {
                    error.get_or_init(|| status.message().to_owned());
                    true
                })
        };
        let swept = self.store.sweep(sweep, may_be_open).await?;
        Ok(GarbageReport { temporal_error: error.get().cloned(), ..swept })
    }
}
