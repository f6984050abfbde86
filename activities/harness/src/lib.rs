//! Runs an external coding agent, a harness, as a process. abide speaks the Agent Client Protocol on its stdio, and
//! serves the run's tools to it through an MCP gateway.
//!
//! This crate makes no decisions, and writes only to the harness's own files. It reports everything that the harness
//! does as [`HarnessEvent`]s, in order.

mod client;
mod gateway;
mod hosts;
mod login;
mod login_mask;
mod own_call;
mod own_key;
mod prepare;
mod preset;
mod renewal;
mod repository_settings;
mod session;
mod session_home;
mod settings_copies;
mod unneeded_settings;
mod user_files;
mod user_home;

use std::{
    path::Path,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use abide_documents::HarnessSpec;
use abide_executor::{Executor, Leash, Process};
use abide_proto::{
    failure::{Code, Failure},
    message::Part,
    tool::ToolDefinition,
};
use agent_client_protocol::v1::schema::{ContentBlock, ImageContent, PromptRequest, StopReason, TextContent};
pub use gateway::{HELPER, bridge};
pub use login_mask::LoginMask;
pub use own_call::OwnCall;
use parking_lot::Mutex;
pub use prepare::{Preparation, PreparedLaunch};
pub use preset::locate;
use serde_json::{Value, json};
use tokio::{
    io::AsyncReadExt,
    sync::{mpsc, oneshot, watch},
    task::JoinSet,
    time::timeout,
};

use crate::{client::AcpClient, gateway::Gateway, login::LoginCopy, session::Session, settings_copies::SettingsCopies};

/// The most events that are queued while the run waits. A harness that sends more is blocked.
const MAX_QUEUED_EVENTS: usize = 1024;
/// How long a harness gets to save its session and exit.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);
/// Some harnesses keep replaying a session's history after they report it as loaded. The replay counts as finished
/// after this much silence.
const REPLAY_SILENCE: Duration = Duration::from_millis(200);
const MAX_REPLAY_TIME: Duration = Duration::from_secs(10);
/// How soon renewed tokens reach the user's login, and from there other sessions.
const SYNCHRONISE_LOGIN_EVERY: Duration = Duration::from_millis(500);
const KEPT_STDERR_BYTES: usize = 16 << 10;
/// The most characters of a harness's output that an error message quotes.
const QUOTED_CHARS: usize = 600;

/// Something that a harness has said or done.
pub enum HarnessEvent {
    /// A piece of the harness's reply.
    Text(String),
    /// A call of one of the harness's own tools, with its latest update applied.
    OwnCall(OwnCall),
    Request(Request),
    /// The harness asked for a permission without offering an "allow once" option, and was refused.
    PermissionRefused(OwnCall),
    TokenUsage(TokenUsage),
    /// Any other update. It shows only that the harness has not stalled.
    OtherUpdate,
    /// The value is true if the turn ran into a limit on tokens or requests.
    TurnEnded(Result<bool, Failure>),
    /// The process has ended. The text says how.
    Exited(String),
}

/// A call through the gateway, or a request for permission. The harness waits for its answer.
pub struct Request {
    pub tool: String,
    pub arguments: Value,
    /// The call that needs the permission. It is `None` for a call through the gateway.
    pub own_call: Option<OwnCall>,
    pub asked_at: Instant,
    answer: oneshot::Sender<Answer>,
}

/// The answer to a [`Request`]. A permission is granted unless the answer is an error. The protocol cannot carry the
/// reason for a refusal.
#[derive(Clone)]
pub struct Answer {
    pub is_error: bool,
    pub parts: Vec<Part>,
}

impl Request {
    pub fn answer(self, answer: Answer) {
        let _ = self.answer.send(answer);
    }

    /// Whether the harness has stopped waiting, for example because its own timeout has expired.
    pub fn is_withdrawn(&self) -> bool {
        self.answer.is_closed()
    }
}

pub struct TokenUsage {
    pub input_tokens: u64,
    pub output_tokens: u64,
}

impl TokenUsage {
    fn of(usage: &Value) -> Option<Self> {
        let count = |name: &str| Some(usage[name].as_u64()?.min(u32::MAX.into()));
        Some(Self { input_tokens: count("inputTokens")?, output_tokens: count("outputTokens")? })
    }
}

pub struct StartOptions<'a> {
    pub executor: &'a dyn Executor,
    pub launch: PreparedLaunch,
    pub spec: &'a HarnessSpec,
    /// The path of abide's binary, which the harness starts as the bridge to the gateway.
    pub own_binary: &'a Path,
    pub tools: Vec<ToolDefinition>,
    /// The id of a conversation to resume, if the harness supports that.
    pub conversation_to_resume: Option<&'a str>,
    /// How long the harness may take to become ready.
    pub startup_timeout: Duration,
}

/// A running harness. Dropping it ends the process and all processes that it has started.
pub struct Harness {
    session: Session,
    events: mpsc::Receiver<HarnessEvent>,
    client: AcpClient,
    tools: watch::Sender<Vec<ToolDefinition>>,
    mask: LoginMask,
    /// Aborting this task closes the harness's input.
    protocol: tokio::task::AbortHandle,
    ended: watch::Receiver<Option<String>>,
    tasks: JoinSet<()>,
    _kill_on_drop: Leash,
    /// This field follows the process guard, so the login's copy is removed right after the process is told to end.
    _login: Option<Arc<LoginCopy>>,
    _copies: Option<SettingsCopies>,
}

impl Harness {
    pub async fn start(options: StartOptions<'_>) -> Result<Self, Failure> {
        let name = options.spec.name();
        let PreparedLaunch { mut launch, workspace: folder, login, copies, mask } = options.launch;
        let unavailable =
            |why: String| Code::HarnessUnavailable.because(format!("the harness `{name}` cannot be started: {why}"));
        let (sender, events) = mpsc::channel(MAX_QUEUED_EVENTS);
        let (tools, offered) = watch::channel(options.tools);
        let gateway = Gateway { tools: offered, events: sender.clone() }.listen().await;
        let (port, gateway, serving) =
            gateway.map_err(|error| unavailable(format!("its gateway has no port: {error}")))?;
        if let Some(confinement) = &mut launch.confinement {
            confinement.allow_host(format!("127.0.0.1:{port}"));
            confinement.allow_program(options.own_binary);
        }
        let process = options.executor.spawn(launch).await.map_err(|error| unavailable(error.to_string()))?;
        let Process { stdin, stdout, stderr, status, leash } = process;

        let client = AcpClient { events: sender, turn: Arc::default(), update_outside_turn: Arc::default() };
        let (connected, connection) = oneshot::channel();
        let (close_sender, connection_closed) = oneshot::channel();
        let mut tasks = JoinSet::new();
        let (end, mut ended) = watch::channel(None);
        tasks.spawn(serving);
        let login = login.map(Arc::new);
        if let Some(login) = &login {
            tasks.spawn(keep_login_synchronised(Arc::downgrade(login)));
        }
        let serving = client.clone().serve(stdin, stdout, connected);
        let protocol = tasks.spawn(async move { drop(close_sender.send(serving.await.err())) });
        let exit_mask = mask.clone();
        tasks.spawn(
            async move { drop(end.send(Some(describe_exit(status, stderr, connection_closed, &exit_mask).await))) },
        );

        let handshake_mask = mask.current();
        let handshake = session::Handshake {
            spec: options.spec,
            folder,
            own_binary: options.own_binary,
            gateway,
            mask: &handshake_mask,
        };
        let session = async {
            let opened = match connection.await {
                Ok(connection) => handshake.open(connection, options.conversation_to_resume).await,
                Err(_) => Err(None),
            };
            match opened {
                Ok(session) => Ok(session),
                Err(Some(failure)) => Err(failure),
                Err(None) => Err(unavailable(wait_for_exit(&mut ended).await)),
            }
        };
        let timeout_message = format!(
            "the harness `{name}` was not ready after {} s; check that its command speaks the Agent Client Protocol, and that \
             it is signed in",
            options.startup_timeout.as_secs()
        );
        let session = timeout(options.startup_timeout, session)
            .await
            .map_err(|_| Code::HarnessStalled.because(timeout_message))??;
        if session.is_loaded {
            let replay =
                async { while timeout(REPLAY_SILENCE, client.update_outside_turn.notified()).await.is_ok() {} };
            let _ = timeout(MAX_REPLAY_TIME, replay).await;
        }
        Ok(Self {
            session,
            events,
            client,
            tools,
            mask,
            protocol,
            ended,
            tasks,
            _kill_on_drop: leash,
            _login: login,
            _copies: copies,
        })
    }

    pub fn session_id(&self) -> String {
        self.session.id.to_string()
    }

    /// Whether the harness has loaded the conversation that it was asked to resume.
    pub fn has_resumed(&self) -> bool {
        self.session.is_loaded
    }

    pub fn mask(&self) -> LoginMask {
        self.mask.clone()
    }

    pub fn can_resume(&self) -> bool {
        self.session.can_load
    }

    pub fn is_alive(&self) -> bool {
        self.ended.borrow().is_none() && !self.protocol.is_finished()
    }

    pub fn is_in_turn(&self) -> bool {
        self.client.turn.lock().is_some()
    }

    /// Replaces the gateway's tools, and notifies the harness if they have changed.
    pub fn set_tools(&self, tools: Vec<ToolDefinition>) {
        self.tools.send_if_modified(|known| std::mem::replace(known, tools.clone()) != tools);
    }

    /// Begins a turn.
    pub fn prompt(&mut self, parts: Vec<Part>) {
        let block = |part| match part {
            Part::Text(text) => Some(ContentBlock::Text(TextContent::new(text))),
            Part::Image { media_type, base64 } if self.session.takes_images => {
                Some(ContentBlock::Image(ImageContent::new(base64, media_type)))
            }
            _ => None,
        };
        let request = PromptRequest::new(self.session.id.clone(), parts.into_iter().filter_map(block).collect());
        let session = self.session.clone();
        let client = self.client.clone();
        let mask = self.mask.clone();
        *client.turn.lock() = Some(Default::default());
        self.tasks.spawn(async move {
            let response = session.connection.send_request(request).block_task().await;
            *client.turn.lock() = None;
            let usage = response.as_ref().ok().and_then(|response| TokenUsage::of(&json!(response)["usage"]));
            let end =
                match response.map(|response| response.stop_reason) {
                    Ok(StopReason::Refusal) => {
                        Err(Code::LlmRefused.because("the harness refused to answer; reword the request"))
                    }
                    Ok(StopReason::Cancelled) => Err(Code::HarnessFailed
                        .because("the harness has given up its turn, though abide has not cancelled it")),
                    Ok(reason) => Ok(matches!(reason, StopReason::MaxTokens | StopReason::MaxTurnRequests)),
                    Err(error) => match session::failure(&session.spec, &error, &mask.current()) {
                        Some(failure) => Err(failure),
                        None => return,
                    },
                };
            if let Some(usage) = usage {
                let _ = client.events.send(HarnessEvent::TokenUsage(usage)).await;
            }
            let _ = client.events.send(HarnessEvent::TurnEnded(end)).await;
        });
    }

    /// Waits for the next event. This method is cancellation safe.
    pub async fn next(&mut self) -> HarnessEvent {
        tokio::select! {
            biased;
            Some(event) = self.events.recv() => event,
            why = wait_for_exit(&mut self.ended) => HarnessEvent::Exited(why),
        }
    }

    /// Whether the harness has sent events that have not been read yet.
    pub fn has_backlog(&self) -> bool {
        !self.events.is_empty()
    }

    /// Takes the events that have not been read yet.
    pub fn backlog(&mut self) -> Vec<HarnessEvent> {
        // The mask has to read renewed tokens before the login's copy is removed.
        self.mask.current();
        std::iter::from_fn(|| self.events.try_recv().ok()).take(MAX_QUEUED_EVENTS).collect()
    }

    /// Closes the harness's input, and gives it time to save its session before it is killed.
    pub async fn close(mut self) {
        self.protocol.abort();
        let _ = timeout(SHUTDOWN_TIMEOUT, wait_for_exit(&mut self.ended)).await;
    }
}

async fn keep_login_synchronised(login: Weak<LoginCopy>) {
    loop {
        tokio::time::sleep(SYNCHRONISE_LOGIN_EVERY).await;
        let Some(login) = login.upgrade() else { return };
        if let Err(error) = login.synchronise() {
            tracing::warn!(%error, "cannot pass on the renewed tokens of a harness");
        }
    }
}

/// Waits until the harness has ended, and returns the description of how it ended.
async fn wait_for_exit(ended: &mut watch::Receiver<Option<String>>) -> String {
    ended.wait_for(Option::is_some).await.ok().and_then(|why| why.clone()).unwrap_or_default()
}

/// Reads the harness's stderr until it exits or closes its output, and describes how it ended.
async fn describe_exit(
    mut status: oneshot::Receiver<i32>,
    mut stderr: impl tokio::io::AsyncRead + Unpin,
    connection_closed: oneshot::Receiver<Option<agent_client_protocol::Error>>,
    mask: &LoginMask,
) -> String {
    let printed = Mutex::new(Vec::new());
    let mut reading = std::pin::pin!(futures::FutureExt::fuse(async {
        let mut piece = vec![0; 4096];
        while let Ok(length @ 1..) = stderr.read(&mut piece).await {
            let mut printed = printed.lock();
            printed.extend(&piece[..length]);
            let excess = printed.len().saturating_sub(KEPT_STDERR_BYTES);
            printed.drain(..excess);
        }
    }));
    let mut exit = std::pin::pin!(async {
        let (error, status) = tokio::select! {
            biased;
            error = connection_closed => (error.ok().flatten(), timeout(SHUTDOWN_TIMEOUT, &mut status).await.ok().and_then(Result::ok)),
            status = &mut status => (None, status.ok()),
        };
        match (error.and_then(|error| error.data), status) {
            (Some(error), None | Some(0)) => {
                format!("its connection broke ({})", mask.current().excerpt(&error.to_string(), QUOTED_CHARS))
            }
            (_, Some(status)) => format!("it exited with status {status}"),
            (None, None) => "it closed its output".into(),
        }
    });
    let how = tokio::select! {
        how = &mut exit => {
            let _ = timeout(SHUTDOWN_TIMEOUT / 10, &mut reading).await;
            how
        }
        () = &mut reading => exit.await,
    };
    let printed: Vec<_> = mask.current().text(String::from_utf8_lossy(&printed.lock()).trim()).chars().collect();
    let last: String = printed[printed.len().saturating_sub(QUOTED_CHARS)..].iter().collect();
    if last.is_empty() { how } else { format!("{how}, and last printed: {last}") }
}
