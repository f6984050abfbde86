//! The least that a step can cost on Temporal: two activities that do nothing. It speaks the protocol of `peers/host.py`.
//!
//! The second activity is a local one for `lookup`, and a regular one for any other tool. In the variant `working` the two
//! also do the least [work] of an agent with a journal, and in `design` what abide's design adds to that.

mod journal;
mod work;

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::json;
use temporalio_client::{Client, ClientOptions, Connection, ConnectionOptions, GrpcCompression, WorkflowStartOptions};
use temporalio_macros::{activities, workflow, workflow_methods};
use temporalio_sdk::{
    Runtime, Worker, WorkerOptions,
    activities::{ActivityContext, ActivityError},
};
use temporalio_workflow::{ActivityOptions, LocalActivityOptions, WorkflowContext, WorkflowResult};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    sync::Notify,
};
use work::Work;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const LIMIT: Duration = Duration::from_secs(60);
// As abide's, which notice a crash within seconds. Each is a timer that Temporal has to store and to fire.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);
const HOST_TIMEOUT: Duration = Duration::from_secs(2);
const STICKY_TIMEOUT: Duration = Duration::from_secs(1);
const WORKFLOW_TASK_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Deserialize)]
struct Order {
    id: String,
    prompt: String,
}

#[derive(Deserialize)]
struct Script {
    steps: u32,
    tool: String,
    #[serde(default)]
    own_queue: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Plan {
    run: String,
    steps: u32,
    is_local: bool,
    /// For the tool, in place of the workflow's.
    own_queue: Option<String>,
    /// Whether a last model call follows the steps.
    answers: bool,
    /// Whether it also has a setup and a stored end.
    as_designed: bool,
}

pub struct Calls(Option<Arc<Work>>);

#[activities]
impl Calls {
    #[activity]
    pub async fn set_up(self: Arc<Self>, _: ActivityContext, _run: String) -> Result<(), ActivityError> {
        let Some(work) = &self.0 else { return Ok(()) };
        Ok(work.set_up().await?)
    }

    #[activity]
    pub async fn model(self: Arc<Self>, _: ActivityContext, run: String) -> Result<(), ActivityError> {
        let Some(work) = &self.0 else { return Ok(()) };
        Ok(work.ask_model(&run).await?)
    }

    #[activity]
    pub async fn tool(self: Arc<Self>, _: ActivityContext, run: String) -> Result<(), ActivityError> {
        let Some(work) = &self.0 else { return Ok(()) };
        Ok(work.call_tool(&run).await?)
    }

    #[activity]
    pub async fn finish(self: Arc<Self>, _: ActivityContext, run: String) -> Result<(), ActivityError> {
        let Some(work) = &self.0 else { return Ok(()) };
        Ok(work.finish(&run).await?)
    }
}

#[workflow]
#[derive(Default)]
pub struct Steps;

#[workflow_methods]
impl Steps {
    #[run]
    pub async fn run(ctx: &mut WorkflowContext<Self>, plan: Plan) -> WorkflowResult<u32> {
        let Plan { run, steps, is_local, own_queue, answers, as_designed } = plan;
        let options = |queue: Option<String>| {
            ActivityOptions::with_start_to_close_timeout(LIMIT)
                .heartbeat_timeout(HEARTBEAT_TIMEOUT)
                .maybe_schedule_to_start_timeout(queue.as_ref().map(|_| HOST_TIMEOUT))
                .maybe_task_queue(queue)
                .build()
        };
        let locally = || LocalActivityOptions::builder().start_to_close_timeout(LIMIT).build();
        if as_designed {
            ctx.execute_activity(Calls::set_up, run.clone(), options(None)).await?;
        }
        for _ in 0..steps {
            ctx.execute_activity(Calls::model, run.clone(), options(None)).await?;
            if is_local {
                ctx.execute_local_activity(Calls::tool, run.clone(), locally()).await?;
            } else {
                ctx.execute_activity(Calls::tool, run.clone(), options(own_queue.clone())).await?;
            }
        }
        if answers {
            ctx.execute_activity(Calls::model, run.clone(), options(None)).await?;
        }
        if as_designed {
            ctx.execute_local_activity(Calls::finish, run, locally()).await?;
        }
        Ok(steps)
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let (address, queue) = (std::env::var("RIG_TEMPORAL")?, std::env::var("RIG_NAME")?);
    let mut connection = ConnectionOptions::new(url::Url::parse(&format!("http://{address}"))?).build();
    connection.grpc_compression = GrpcCompression::None;
    let client = Client::new(Connection::connect(connection).await?, ClientOptions::new("default").build())?;
    let runtime = Runtime::from_current_tokio(Default::default())?;
    let variant = std::env::var("RIG_VARIANT")?;
    let work = (!variant.is_empty()).then(|| Work::new(variant == "design")).transpose()?.map(Arc::new);
    let options = WorkerOptions::new(&queue)
        .sticky_queue_schedule_to_start_timeout(STICKY_TIMEOUT)
        .register_activities(Calls(work.clone()))
        .register_workflow::<Steps>()?
        .build();
    let own_options = WorkerOptions::new(own_queue_beside(&queue)).register_activities(Calls(work.clone())).build();
    let worker = |options| Worker::new(&runtime, client.clone(), options).map_err(|error| anyhow!("{error}"));
    let (mut shared, own_is_wanted) = (worker(options)?, Notify::new());
    let own = async {
        own_is_wanted.notified().await;
        worker(own_options)?.run().await.map_err(|error| anyhow!("{error}"))
    };
    println!("{}", json!({"ready": true}));
    tokio::select! {
        ended = shared.run() => ended.map_err(|error| anyhow!("{error}")),
        ended = own => ended,
        ended = take_orders(&client, queue, work, &own_is_wanted) => ended,
    }
}

fn own_queue_beside(queue: &str) -> String {
    format!("{queue}-own")
}

async fn take_orders(client: &Client, queue: String, work: Option<Arc<Work>>, own_is_wanted: &Notify) -> Result<()> {
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        let Order { id, prompt } = serde_json::from_str(&line)?;
        let Script { steps, tool, own_queue } = serde_json::from_str(&prompt)?;
        if own_queue {
            own_is_wanted.notify_one();
        }
        let own_queue = own_queue.then(|| own_queue_beside(&queue));
        if let Some(work) = &work {
            work.begin(&id, &prompt).await?;
        }
        let options = WorkflowStartOptions::new(&queue, &id).task_timeout(WORKFLOW_TASK_TIMEOUT).build();
        let (answers, as_designed) = (work.is_some(), work.as_ref().is_some_and(|work| work.as_designed));
        let plan = Plan { run: id.clone(), steps, is_local: tool == "lookup", own_queue, answers, as_designed };
        let workflow = client.start_workflow(Steps::run, plan, options).await?;
        tokio::spawn(async move {
            match workflow.get_result(Default::default()).await {
                Ok(steps) => println!("{}", json!({"id": id, "output": format!("done {steps}")})),
                Err(error) => println!("{}", json!({"id": id, "error": error.to_string()})),
            }
        });
    }
    Ok(())
}
