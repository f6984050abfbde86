//! Keeps a Temporal Schedule for each document that has a schedule.

use std::time::Duration;

use abide_contract::TASK_QUEUE;
use abide_documents::{Overlap, ScheduleSpec};
use abide_dsl::duration;
use abide_store::Store;
use anyhow::Result;
use temporalio_common::protos::temporal::api::{
    common::v1::{Payloads, WorkflowType},
    enums::v1::ScheduleOverlapPolicy,
    schedule::v1::{
        self as temporal, IntervalSpec, Schedule, ScheduleAction, SchedulePatch, SchedulePolicies,
        schedule_action::Action,
    },
    taskqueue::v1::TaskQueue,
    workflow::v1::NewWorkflowExecutionInfo,
    workflowservice::v1::{
        CreateScheduleRequest, DeleteScheduleRequest, DescribeScheduleRequest, DescribeScheduleResponse,
        PatchScheduleRequest, UpdateScheduleRequest,
    },
};
use tonic::{Code, Status};
use uuid::Uuid;

use super::{
    Temporal,
    temporal::{payload, with_timeout},
};

/// Temporal takes no shorter one.
const SHORTEST_CATCH_UP: i64 = 10_000;

impl Temporal {
    /// Creates, updates or deletes the resource's schedule. One that is paused stays so.
    pub(super) async fn sync_schedule(&self, store: &Store, resource: Uuid) -> Result<()> {
        let mut service = self.client.connection().workflow_service();
        let id = resource.to_string();
        let namespace = self.namespace.clone();
        let schedule_id = schedule_id(&id);
        let request_id = Uuid::new_v4().to_string();
        let wanted = store.resource_by_id(resource).await?.and_then(|found| found.document.timetable());
        let outcome = match (wanted.map(|spec| schedule(resource, &spec)), self.describe_schedule(&id).await?) {
            (None, None) => Ok(()),
            (None, Some(_)) => service
                .delete_schedule(with_timeout(DeleteScheduleRequest { namespace, schedule_id, ..Default::default() }))
                .await
                .map(drop),
            (schedule, None) => {
                let request =
                    CreateScheduleRequest { namespace, schedule_id, schedule, request_id, ..Default::default() };
                service.create_schedule(with_timeout(request)).await.map(drop)
            }
            (Some(new), Some(old)) => {
                let schedule = Some(Schedule { state: old.schedule.and_then(|old| old.state), ..new });
                let request =
                    UpdateScheduleRequest { namespace, schedule_id, schedule, request_id, ..Default::default() };
                service.update_schedule(with_timeout(request)).await.map(drop)
            }
        };
        let refusal = match outcome {
            Err(status) if status.code() == Code::InvalidArgument => {
                Some(format!("Temporal has refused it: {}", status.message()))
            }
            other => other.map(|()| None)?,
        };
        Ok(store.note_schedule_error(&id, refusal.as_deref()).await?)
    }

    pub(super) async fn pause_schedule(&self, resource: &str, paused: bool, by: &str) -> Result<(), Status> {
        let note = |wanted: bool| if wanted == paused { format!("by {by}") } else { String::new() };
        let request = PatchScheduleRequest {
            namespace: self.namespace.clone(),
            schedule_id: schedule_id(resource),
            patch: Some(SchedulePatch { pause: note(true), unpause: note(false), ..Default::default() }),
            request_id: Uuid::new_v4().to_string(),
            ..Default::default()
        };
        self.client.connection().workflow_service().patch_schedule(with_timeout(request)).await.map(drop)
    }

    pub(super) async fn describe_schedule(&self, resource: &str) -> Result<Option<DescribeScheduleResponse>, Status> {
        let request = DescribeScheduleRequest { namespace: self.namespace.clone(), schedule_id: schedule_id(resource) };
        match self.client.connection().workflow_service().describe_schedule(with_timeout(request)).await {
            Err(status) if super::temporal::proves_absence(&status) => Ok(None),
            found => found.map(|found| Some(found.into_inner())),
        }
    }
}

fn schedule_id(resource: &str) -> String {
    format!("abide-{resource}")
}

fn schedule(resource: Uuid, spec: &ScheduleSpec) -> Schedule {
    let length = |millis: i64| Duration::from_millis(millis as u64).try_into().ok();
    let every = spec.every.iter().filter_map(|every| duration::millis(every).ok());
    let start = NewWorkflowExecutionInfo {
        workflow_id: schedule_id(&resource.to_string()),
        workflow_type: Some(WorkflowType { name: "abide.Scheduled".into() }),
        task_queue: Some(TaskQueue { name: TASK_QUEUE.into(), ..Default::default() }),
        input: Some(Payloads { payloads: vec![payload(&resource)] }),
        ..Default::default()
    };
    // Temporal sees only the workflow that starts a run. Whether the last run is in the way is for that one to find.
    let overlap = match spec.overlap {
        Overlap::Allow => ScheduleOverlapPolicy::AllowAll,
        Overlap::Buffer | Overlap::Cancel => ScheduleOverlapPolicy::BufferOne,
        Overlap::Skip => ScheduleOverlapPolicy::Skip,
    };
    Schedule {
        spec: Some(temporal::ScheduleSpec {
            cron_string: spec.cron.iter().flat_map(|cron| alternatives(cron)).collect(),
            interval: every.map(|every| IntervalSpec { interval: length(every), phase: None }).collect(),
            timezone_name: spec.timezone.clone().unwrap_or_default(),
            ..Default::default()
        }),
        action: Some(ScheduleAction { action: Some(Action::StartWorkflow(start)) }),
        policies: Some(SchedulePolicies {
            overlap_policy: overlap.into(),
            catchup_window: spec.catch_up_millis().ok().and_then(|window| length(window.max(SHORTEST_CATCH_UP))),
            ..Default::default()
        }),
        state: None,
    }
}

/// Where a line has both a day and a weekday, cron takes either, and Temporal would want both.
fn alternatives(cron: &str) -> Vec<String> {
    match cron.split_whitespace().collect::<Vec<_>>()[..] {
        [minute, hour, day, month, weekday] if !day.starts_with('*') && !weekday.starts_with('*') => {
            vec![format!("{minute} {hour} {day} {month} *"), format!("{minute} {hour} * {month} {weekday}")]
        }
        _ => vec![cron.to_owned()],
    }
}
