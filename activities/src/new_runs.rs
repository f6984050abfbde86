//! Runs that no person asks for: a workflow's children, and a schedule's.

use std::time::Duration;

use abide_documents::{Kind, Overlap, ScheduleSpec, run_inputs::RunInputs};
use abide_proto::{failure::Code, placeholders::Values};
use abide_store::NewRun;
use uuid::Uuid;

use crate::{Interruption, Result, Services};

/// Pins documents and resolves their variables, as the API does for a person.
#[async_trait::async_trait]
pub trait Launcher: Send + Sync {
    /// The inner error says why there can be no such run.
    async fn prepare(&self, order: Order) -> abide_store::Result<Result<NewRun, String>>;
}

#[derive(Default)]
pub struct Order {
    pub org: String,
    /// None for whichever has the name.
    pub kind: Option<Kind>,
    pub name: String,
    /// Of a workflow's `document`.
    pub version: Option<String>,
    /// An agent's message, or a workflow's input.
    pub input: Option<serde_json::Value>,
    pub model: Option<String>,
    pub environments: Vec<String>,
    pub values: Values,
    pub setting: RunInputs,
    pub by: String,
}

impl Order {
    pub fn of_schedule(org: &str, slug: &str, schedule: ScheduleSpec) -> Self {
        Self {
            org: org.into(),
            kind: schedule.target.kind.and_then(|kind| kind.parse().ok()),
            name: schedule.target.slug,
            input: schedule.input.or(schedule.message.map(Into::into)),
            environments: schedule.environment.into_iter().collect(),
            by: format!("the schedule {slug}"),
            ..Self::default()
        }
    }
}

impl Services {
    pub(crate) async fn prepare(&self, order: Order) -> Result<Result<NewRun, String>> {
        Ok(self.launcher.get().expect("the worker has set it").prepare(order).await?)
    }
}

pub(crate) async fn on_schedule(services: &Services, id: Uuid, occasion: String) -> Result<()> {
    let store = &services.store;
    let Some(resource) = store.resource_by_id(id).await? else { return Ok(()) };
    let (metadata, Some(schedule)) = (&resource.document.metadata, resource.document.timetable()) else {
        return Ok(());
    };
    let (org, request) =
        (metadata.org.as_deref().unwrap_or_default(), (occasion, store.keyed_digest(&resource.id.as_str().into())));
    if store.requested(org, &request).await?.is_some() {
        return Ok(());
    }
    for live in store.live_runs_of(&resource.id).await? {
        match schedule.overlap {
            Overlap::Allow => {}
            Overlap::Skip => return Ok(()),
            Overlap::Buffer | Overlap::Cancel => {
                if schedule.overlap == Overlap::Cancel {
                    // It may just have ended.
                    let _ = store.cancel(live, "its schedule").await;
                }
                return Err(Interruption::Retry { label: "LAST_RUN_IS_LIVE", after: Duration::from_secs(2) });
            }
        }
    }
    let new = services
        .prepare(Order::of_schedule(org, &metadata.slug, schedule))
        .await?
        .map_err(|why| Code::ReferenceNotFound.because(why))?;
    store.create_run(NewRun { request: Some(request), schedule: Some(resource.id), ..new }).await?;
    Ok(store.note_schedule_trouble(&id.to_string(), None).await?)
}
