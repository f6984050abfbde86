//! Lists plugins, and hands pushes and rollbacks to their workflow.

use abide_api::{
    AwaitPushRequest, Convert, GetPluginsRequest, GetPluginsResponse, Page, PushPluginRequest,
    push_plugin_request::Source,
};
use abide_documents::plugin::{Options, Permissions, Report};
use abide_proto::{
    access::Permission,
    id::{Digest, PushId},
};
use abide_rules::plugins::rollback_version;
use abide_store::{Push, PushSource};
use tonic::Status;

use super::{Api, Result, parse};

const MAX_ENTRY_BYTES: usize = 1 << 20;

impl Api {
    pub(super) async fn begin_push(&self, request: PushPluginRequest) -> Result<PushId> {
        let PushPluginRequest { org, source, name, entry, prefix, dry_run } = request;
        let (origin, zip) = match source {
            Some(Source::Zip(zip))
                if zip.len() <= abide_plugin::MAX_PACKED_BYTES
                    && entry.iter().all(|json| json.text.len() <= MAX_ENTRY_BYTES) =>
            {
                let entry = Convert::from_api(entry).map_err(|_| Status::invalid_argument("the entry is not JSON"))?;
                (PushSource::Upload(Options { prefix, name, entry }), Some(zip))
            }
            Some(Source::Earlier(wanted)) => (self.find_version(&org, &name.unwrap_or_default(), &wanted).await?, None),
            _ => {
                return Err(Status::invalid_argument(
                    "a push needs a zip of at most 100 MiB, and its entry may have 1 MiB",
                )
                .into());
            }
        };
        let permissions = Permissions { writes_reserved_labels: self.bearer.may(Permission::ReservedLabels) };
        let push = Push { org, origin, dry_run, by: self.bearer.name.clone(), permissions };
        if let Some(zip) = &zip {
            self.bearer.set_audit_subject(format!("a zip with the SHA-256 {}", Digest::of_bytes(zip)));
        }
        Ok(self.store.create_push(&push, zip).await?)
    }

    pub(super) async fn await_push(&self, request: AwaitPushRequest) -> Result<Report> {
        let id = parse("push", &request.push)?;
        let outcome = self.await_outcome(|| self.store.collect_push(request.org.as_str(), id)).await?;
        let report = outcome.map_err(Status::failed_precondition)?;
        for member in &report.members {
            self.runs
                .apply_rules_to_waiting_calls(self.activities.evaluator(), &request.org, member.kind, &member.slug)
                .await;
        }
        Ok(report)
    }

    pub(super) async fn plugins(&self, request: GetPluginsRequest) -> Result<GetPluginsResponse> {
        let GetPluginsRequest { org, name, limit, cursor } = request;
        let page = Page::read("plugins", limit, cursor.as_deref())?;
        let names = match name {
            Some(name) => vec![name],
            None => self.store.plugin_names(&org).await?,
        };
        let (names, next_cursor) = page.select(names, String::clone);
        let mut reports = Vec::new();
        for name in names {
            reports.push(self.store.plugin(&org, &name).await?.1.into());
        }
        Ok(GetPluginsResponse { reports, next_cursor })
    }

    async fn find_version(&self, org: &str, name: &str, wanted: &str) -> Result<PushSource> {
        let (plugin, Report { versions, .. }) = self.store.plugin(org, name).await?;
        let found = rollback_version(&versions, wanted);
        let which = if wanted.is_empty() { "earlier version".into() } else { format!("version `{wanted}`") };
        let missing =
            Status::not_found(format!("the plugin `{name}` has no {which}; `abide plugin show {name}` lists them"));
        Ok(PushSource::Version { plugin, number: found.ok_or(missing)?.number })
    }
}
