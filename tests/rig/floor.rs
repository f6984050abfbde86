//! The least that a step can cost on Temporal: two activities that do nothing. It speaks the protocol of `peers/host.py`.
//!
//! The second activity is a local one for `lookup`, and a regular one for any other tool.

use std::time::Duration;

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
use tokio::io::{AsyncBufReadExt, BufReader};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const LIMIT: Duration = Duration::from_secs(60);
// As abide's, which notice a crash within seconds. Each is a timer that Temporal has to store and to fire.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);
const STICKY_TIMEOUT: Duration = Duration::from_secs(1);
const WORKFLOW_TASK_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Deserialize)]
struct Order {
    id: String,
    prompt: String,
}

#[derive(Serialize, Deserialize)]
pub struct Script {
    steps: u32,
    tool: String,
}

pub struct Empty;

#[activities]
impl Empty {
    #[activity]
    pub async fn nothing(_: ActivityContext) -> Result<(), ActivityError> {
        Ok(())
    }
}

#[workflow]
#[derive(Default)]
pub struct Steps;

#[workflow_methods]
impl Steps {
    #[run]
    pub async fn run(ctx: &mut WorkflowContext<Self>, script: Script) -> WorkflowResult<u32> {
        let options =
            || ActivityOptions::with_start_to_close_timeout(LIMIT).heartbeat_timeout(HEARTBEAT_TIMEOUT).build();
        let regular = || ctx.execute_activity(Empty::nothing, (), options());
        for _ in 0..script.steps {
            regular().await?;
            if script.tool == "lookup" {
                let options = LocalActivityOptions::builder().start_to_close_timeout(LIMIT).build();
                ctx.execute_local_activity(Empty::nothing, (), options).await?;
            } else {
                regular().await?;
            }
        }
        Ok(script.steps)
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let (address, queue) = (std::env::var("RIG_TEMPORAL")?, std::env::var("RIG_NAME")?);
    let mut connection = ConnectionOptions::new(url::Url::parse(&format!("http://{address}"))?).build();
    connection.grpc_compression = GrpcCompression::None;
    let client = Client::new(Connection::connect(connection).await?, ClientOptions::new("default").build())?;
    let runtime = Runtime::from_current_tokio(Default::default())?;
    let options = WorkerOptions::new(&queue)
        .sticky_queue_schedule_to_start_timeout(STICKY_TIMEOUT)
        .register_activities(Empty)
        .register_workflow::<Steps>()?
        .build();
    let mut worker = Worker::new(&runtime, client.clone(), options).map_err(|error| anyhow!("{error}"))?;
    println!("{}", json!({"ready": true}));
    tokio::select! {
        ended = worker.run() => ended.map_err(|error| anyhow!("{error}")),
        ended = take_orders(client, queue) => ended,
    }
}

async fn take_orders(client: Client, queue: String) -> Result<()> {
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        let Order { id, prompt } = serde_json::from_str(&line)?;
        let (script, options): (Script, _) = (
            serde_json::from_str(&prompt)?,
            WorkflowStartOptions::new(&queue, &id).task_timeout(WORKFLOW_TASK_TIMEOUT).build(),
        );
        let workflow = client.start_workflow(Steps::run, script, options).await?;
        tokio::spawn(async move {
            match workflow.get_result(Default::default()).await {
                Ok(steps) => println!("{}", json!({"id": id, "output": format!("done {steps}")})),
                Err(error) => println!("{}", json!({"id": id, "error": error.to_string()})),
            }
        });
    }
    Ok(())
}
