//! Expressions run in processes of their own, since one may never end, or take all memory.

use std::{
    collections::HashMap,
    io::{BufRead, Write},
    process::ExitCode,
};

use abide_executor::{Executor, Launch, Leash};
use abide_proto::flow::expression::{self, Compiled};
use parking_lot::Mutex;
use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    time::{ClockId, clock_gettime},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    sync::Semaphore,
};

/// The first argument with which abide's binary is to call [`main`].
pub const HELPER: &str = "__jq";

pub(super) const MAX_VALUE_BYTES: usize = 16 << 20;
/// Of processor time, so that a busy machine fails no expression.
const SECONDS: u64 = 10;
const MEMORY: u64 = 1 << 30;
const MOST_BUSY: usize = 16;
const MOST_IDLE: usize = 4;
const MOST_COMPILED: usize = 500;

pub(crate) struct Pool {
    idle: Mutex<Vec<Helper>>,
    turns: Semaphore,
}

struct Helper {
    requests: Box<dyn AsyncWrite + Send + Unpin>,
    replies: BufReader<Box<dyn AsyncRead + Send + Unpin>>,
    _leash: Leash,
}

impl Default for Pool {
    fn default() -> Self {
        Self { idle: Mutex::default(), turns: Semaphore::new(MOST_BUSY) }
    }
}

impl Helper {
    async fn start(executor: &dyn Executor) -> Result<Self, String> {
        let launch = Launch {
            program: "abide".into(),
            args: vec![HELPER.into()],
            folder: "/".into(),
            // What the allocator reserves counts against the limit on memory.
            env: [("MIMALLOC_ARENA_RESERVE".into(), "32MiB".into())].into(),
            ..Default::default()
        };
        let process = executor.spawn(launch).await.map_err(|error| error.to_string())?;
        Ok(Self { requests: process.stdin, replies: BufReader::new(process.stdout), _leash: process.leash })
    }
}

impl Pool {
    /// `values` are for the globals and then the `variables`.
    pub async fn evaluate(
        &self,
        executor: &dyn Executor,
        code: &str,
        variables: &[String],
        input: &Value,
        values: &[Value],
    ) -> Result<Value, String> {
        let (_turn, request) =
            (self.turns.acquire().await, format!("{}\n{}\n", json!([code, variables]), json!([input, values])));
        let mut helper = loop {
            let idle = self.idle.lock().pop();
            let Some(mut helper) = idle else {
                let mut helper = Helper::start(executor).await?;
                helper
                    .requests
                    .write_all(request.as_bytes())
                    .await
                    .map_err(|error| format!("its process did not start: {error}"))?;
                break helper;
            };
            // It may have died meanwhile.
            if helper.requests.write_all(request.as_bytes()).await.is_ok() {
                break helper;
            }
        };
        let mut reply = Vec::new();
        let _ = (&mut helper.replies).take(MAX_VALUE_BYTES as u64).read_until(b'\n', &mut reply).await;
        match reply.last() {
            Some(b'\n') => {
                let mut idle = self.idle.lock();
                if idle.len() < MOST_IDLE {
                    idle.push(helper);
                }
                serde_json::from_slice(&reply)
                    .unwrap_or(Err("its result is not JSON, or is over 128 levels deep".into()))
            }
            _ if reply.len() == MAX_VALUE_BYTES => Err("its result has over 16 MiB".into()),
            _ => Err(format!("it was stopped, since it took over {SECONDS} s or 1 GiB, or recursed too deep")),
        }
    }
}

/// Answers each pair of lines, the program and its values, with a line.
pub fn main() -> ExitCode {
    let limit = |resource, most| setrlimit(resource, Rlimit { current: Some(most), ..getrlimit(resource) });
    let _ = (limit(Resource::Data, MEMORY), limit(Resource::Core, 0));
    // The parser recurses on every operator.
    let serve = std::thread::Builder::new().stack_size(256 << 20).spawn(move || -> Option<()> {
        let (mut lines, mut compiled) = (std::io::stdin().lock().lines().map_while(Result::ok), HashMap::new());
        loop {
            let (program, values) = (lines.next()?, lines.next()?);
            let _ = limit(Resource::Cpu, clock_gettime(ClockId::ProcessCPUTime).tv_sec as u64 + 1 + SECONDS);
            if compiled.len() > MOST_COMPILED {
                compiled.clear();
            }
            let (code, variables): (String, Vec<String>) = serde_json::from_str(&program).ok()?;
            let filter: &Result<Compiled, String> =
                compiled.entry(program).or_insert_with(|| expression::compile(&code, &variables));
            let reply = match filter.as_ref().map_err(Clone::clone).and_then(|filter| filter.run(&values)) {
                Ok(value) => format!("{{\"Ok\":{value}}}\n"),
                Err(why) => format!("{}\n", json!({"Err": why})),
            };
            std::io::stdout().write_all(reply.as_bytes()).ok()?;
        }
    });
    if serve.is_ok_and(|serving| serving.join().is_ok()) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
