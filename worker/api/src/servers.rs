//! Lists servers, and connects them.

use std::time::Duration;

use abide_api::{
    ConnectServerRequest, Convert, ListServersRequest, ListServersResponse, Page, connect_server_response::Outcome,
};
use abide_dispatch::mcp_store::ServerKey;
use abide_documents::{Kind, plugin::MemberSummary};
use abide_proto::{
    catalog::{KnownServer, ToolChange},
    tool::ToolDefinition,
};
use abide_rules::{approval::policy, plan::PlannedTool};
use abide_store::ConnectRequest;
use tokio::time::{Instant, sleep};
use tonic::Status;

use super::{Api, Result, given_values, resources::slug_of};

const OUTAGE_LIMIT: Duration = Duration::from_secs(15);

impl Api {
    pub(super) async fn servers(&self, request: ListServersRequest) -> Result<ListServersResponse> {
        let page = Page::read("servers", request.limit, request.cursor.as_deref())?;
        let org = request.org.as_str();
        let mut all = self.store.resources(org, Kind::McpServer).await?;
        all.extend(self.store.resources(org, Kind::Toolset).await?);
        let (resources, next_cursor) =
            page.select(all, |resource| (resource.document.kind() == Kind::Toolset, slug_of(resource)));
        let mut servers = Vec::new();
        for resource in resources {
            let spec = &resource.document.spec.as_server().expect("it was found by its kind");
            let MemberSummary { slug, endpoint: reaches, .. } = MemberSummary::of(&resource.document);
            let key = ServerKey { org: org.into(), slug };
            let catalog = match abide_runs::toolsets::list(&self.store, org, spec).await? {
                Some(toolset) => Some(toolset.catalog),
                None => self.store.catalog(&key).await?,
            };
            let verdicts = self.store.verdicts(&key).await?;
            let (protocol, tools) = catalog.map(|catalog| (catalog.protocol, catalog.tools)).unzip();
            let judged = |definition: ToolDefinition| {
                let tool = PlannedTool::new(&key.slug, spec, definition, &verdicts);
                (policy::report(&tool, ToolChange::Unchanged), tool.definition.description)
            };
            servers.push(KnownServer {
                tools: tools.into_iter().flatten().map(judged).collect(),
                name: key.slug,
                description: spec.description.clone(),
                endpoint: reaches.unwrap_or_default(),
                protocol,
            });
        }
        Ok(ListServersResponse { servers: servers.into_api(), next_cursor })
    }

    pub(super) async fn connect(&self, request: ConnectServerRequest) -> Result<Outcome> {
        let org = request.org.as_str().to_owned();
        let (server, variables) = self.runs.freeze_server(&org, &request.server, given_values(request.values)).await?;
        let login_user = Some(self.bearer.name.clone());
        let connect = ConnectRequest { org, server, variables, model: request.model, login_user };
        let id = self.store.create_connect(&connect).await?;
        Ok(match self.await_outcome(|| self.store.connect_outcome(id)).await? {
            Ok(report) => Outcome::Report(report.into()),
            Err(failure) => Outcome::Failure(failure.into()),
        })
    }

    /// Polls the store until it has the outcome of a short workflow.
    pub(super) async fn await_outcome<T, Lookup: Future<Output = abide_store::Result<Option<T>>>>(
        &self,
        look_up: impl Fn() -> Lookup,
    ) -> Result<T> {
        let mut reachable_at = Instant::now();
        loop {
            match look_up().await? {
                Some(outcome) => return Ok(outcome),
                None if self.stopping.is_cancelled() => return Err(Status::aborted("the worker is stopping").into()),
                None => sleep(Duration::from_millis(25)).await,
            }
            match &*self.temporal.outages().borrow() {
                None => reachable_at = Instant::now(),
                Some(why) if reachable_at.elapsed() > OUTAGE_LIMIT => {
                    return Err(Status::aborted(format!("the worker {why}")).into());
                }
                Some(_) => {}
            }
        }
    }
}
