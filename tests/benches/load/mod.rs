//! What the benchmarks of a worker under load share.

use std::{fs, time::Duration};

use abide_api::{Bearer, StartRunRequest, Values, abide_service_client::AbideServiceClient};
use abide_tests::{Model, Stack};
use futures::StreamExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tonic::transport::Endpoint;

const CONCURRENT_STARTS: usize = 16;

/// Returns the numbers on the command line.
pub fn numbers() -> Vec<usize> {
    std::env::args().skip(1).filter_map(|argument| argument.parse().ok()).collect()
}

/// `ABIDE_BIN` names another binary than this build's, and `MEMORY_LIMIT_MB` becomes the worker's setting.
pub async fn stack(model: &Model) -> Stack {
    // The stand-in has a connection for each call.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let binary = std::env::var("ABIDE_BIN").unwrap_or(env!("CARGO_BIN_EXE_abide-under-test").into());
    let mut stack = Stack::new(&binary).await;
    stack.use_model(model);
    if let Ok(megabytes) = std::env::var("MEMORY_LIMIT_MB") {
        stack.write("home/config.toml", format!("memory_limit_mb = {megabytes}"));
    }
    stack
}

/// Starts the runs through the API, since a command for each would take longer than the runs.
pub async fn start_runs(stack: &Stack, model: &Model, agent: &str, runs: usize, message: &str) {
    let socket = format!("unix:{}", stack.home().join("run/api.sock").display());
    let channel = Endpoint::from_shared(socket).unwrap().connect().await.unwrap();
    let token = fs::read_to_string(stack.home().join("keys/api.token")).unwrap();
    let api = AbideServiceClient::with_interceptor(channel, Bearer::new(token.trim()).unwrap());
    let shell = [
        ("OPENAI_BASE_URL".into(), format!("{}/v1", model.url)),
        ("OPENAI_API_KEY".into(), "sk-openai-stand-in".into()),
    ];
    let values = Values { ambient: shell.into(), ..Default::default() };
    let start = async |number| {
        let message = Some(format!("{number} {message}"));
        let request = StartRunRequest {
            org: "default".into(),
            name: agent.into(),
            message,
            values: Some(values.clone()),
            ..Default::default()
        };
        api.clone().start_run(request).await.unwrap();
    };
    futures::stream::iter(0..runs).for_each_concurrent(CONCURRENT_STARTS, start).await;
}

/// Waits until this many runs are in the state. It panics if a run fails.
pub async fn until_runs_are(stack: &Stack, state: &str, runs: usize) {
    let mut database = stack.database().await;
    loop {
        let select = sqlx::query_as("SELECT state, count(*) FROM runs GROUP BY state");
        let counts: Vec<(String, i64)> = select.fetch_all(&mut database).await.unwrap();
        assert!(counts.iter().all(|(found, _)| found != "failed"), "{counts:?}");
        if counts.contains(&(state.to_owned(), runs as i64)) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

/// Prints the process's resident memory, and the most that it has ever had. This needs Linux.
pub fn print_memory(moment: &str, pid: u64) {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let megabytes = |field: &str| {
        let kib = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        kib.trim().trim_end_matches(" kB").parse::<u64>().unwrap() * 1024 / 1_000_000
    };
    println!("{moment}: {} MB, with a peak of {} MB", megabytes("VmRSS:"), megabytes("VmHWM:"));
}
