//! The worker process: Temporal's workers, the API, and the loops between the store and Temporal.

mod config;
mod notifier;
mod outbox;
mod pollers;
mod reconciler;
mod schedules;
mod temporal;

use std::{
    fs::File,
    io::{IsTerminal, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use abide_activities::Activities;
use abide_proto::variables::Providers;
use abide_store::{SecretKey, Store};
use abide_workspace::Grounds;
use anyhow::{Context, Result, ensure};
pub use temporal::{Temporal, joins_a_cluster};
use tokio::{
    net::UnixListener,
    signal::unix::{SignalKind, signal},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;

use crate::{
    api::Api,
    env,
    local::{
        daemon::worker_lock,
        dev_server::DevServer,
        home::{Home, read_or_create},
    },
};

/// How long tool calls in flight may take to finish once the worker is told to stop.
pub const DRAIN_LIMIT: Duration = Duration::from_secs(30);

/// The libraries are quiet by default. They would log every retried poll, and rmcp logs text that nobody has masked.
const DEFAULT_LOG: &str = "abide=info,temporalio_sdk_core::worker::workflow=warn";

pub struct Options {
    pub background: bool,
    /// A socket of this worker's own, beside the home's.
    pub listen: Option<PathBuf>,
    pub json_ready_line: bool,
}

pub async fn run(home: Home, options: Options) -> Result<()> {
    if options.background {
        // Out of reach of the terminal's Ctrl-C and hang-up.
        rustix::process::setsid()?;
    }
    let filter = EnvFilter::new(env("ABIDE_LOG").unwrap_or(DEFAULT_LOG.into()));
    let colour = std::io::stderr().is_terminal() && env("NO_COLOR").is_none();
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        // On a full disk, the complaint about a failed write would fail too, and panic.
        .log_internal_errors(false)
        .with_ansi(colour)
        .with_writer(std::io::stderr)
        .init();
    let stopping = on_stop_signals()?;

    // Those who only ask whether a worker runs hold the lock for an instant.
    let lock = timeout(Duration::from_millis(500), lead(&home)).await.ok().transpose()?;
    if lock.is_none() && options.background {
        return Ok(());
    }
    let member = home.lock("workers").share().await?;
    let served = serve(&home, &options, lock.is_some(), &stopping).await;
    drop(member);
    // The last one out turns off the dev server.
    if let Some(_alone) = home.lock("workers").try_take()? {
        DevServer(&home).stop().await?;
    }
    served
}

async fn serve(home: &Home, options: &Options, leads: bool, stopping: &CancellationToken) -> Result<()> {
    let config = config::Config::load(home)?;
    let (settings, notify) = (config.settings(home)?, config.notify()?);
    let store = open_store(home).await?;
    let Some(temporal) = stopping.run_until_cancelled(Temporal::connect(home, &store)).await.transpose()? else {
        return Ok(());
    };
    let executor = Arc::new(abide_executor::Local::new(std::env::current_exe()?));
    let (providers, allow_commands) =
        (Providers { names: settings.registry.variables(), values: settings.providers.clone() }, settings.allow_stdio);
    let activities =
        Activities::new(store.clone(), executor.clone(), abide_llm::Client::new(config.stall())?, settings).await?;
    let workers = pollers::run(temporal.client.clone(), activities.clone(), config.renewal(), stopping.clone());

    let mut tasks: JoinSet<Result<()>> = JoinSet::new();
    let hosting = activities.clone();
    tasks.spawn(async move { match hosting.keep_hosting().await {} });
    tasks.spawn(outbox::deliver(store.clone(), temporal.clone()));
    tasks.spawn(reconciler::run(store.clone(), temporal.clone()));
    tasks.spawn(temporal.clone().look_after(home.clone()));

    let ui = DevServer(home).running()?.filter(|_| temporal.is_dev_server()).map(|server| server.ui_port);
    let run_url = config
        .run_url
        .clone()
        .or(ui.map(|port| format!("http://127.0.0.1:{port}/namespaces/default/workflows/{{run}}")));
    tasks.spawn(notifier::Notifier { store: store.clone(), executor: executor.clone(), run_url }.run());

    let token = read_or_create(&home.token_file(), SecretKey::generate)?;
    let api = Api {
        store,
        temporal: temporal.clone(),
        home: home.clone(),
        caller: config.owner(),
        providers,
        notify,
        allow_commands,
        executor,
        grounds: Grounds::new(home.path().into()),
        activities: activities.clone(),
        logins: Arc::default(),
        background: options.background,
        stopping: stopping.clone(),
    };
    activities.launch_with(api.clone());
    if let Some(path) = &options.listen {
        ensure!(
            tokio::net::UnixStream::connect(path).await.is_err(),
            "{} is in use; give --listen another path",
            path.display()
        );
        tasks.spawn(api.clone().serve(bind(path)?, token.clone()));
    }
    if leads {
        tasks.spawn(api.serve(bind(&home.socket()?)?, token));
    } else {
        tracing::info!("another worker serves this home's socket; this one takes over when that one is gone");
        let home = home.clone();
        tasks.spawn(async move {
            let _lock = lead(&home).await?;
            api.serve(bind(&home.socket()?)?, token).await
        });
    }
    tracing::info!(home = %home.path().display(), temporal = temporal.address, "the worker is ready");
    if options.json_ready_line {
        println!(
            "{}",
            serde_json::json!({"running": true, "pid": std::process::id(), "temporal_address": temporal.address})
        );
    }

    let mut workers = std::pin::pin!(workers);
    let outcome = tokio::select! {
        biased;
        () = stopping.cancelled() => Ok(()),
        Some(ended) = tasks.join_next() => ended?,
        ended = &mut workers => return ended,
    };
    tracing::info!("stopping; tool calls in flight have {} s to finish", DRAIN_LIMIT.as_secs());
    stopping.cancel();
    let polled_out = async { _ = timeout(Duration::from_secs(2), workers).await };
    let _ = tokio::join!(timeout(DRAIN_LIMIT, activities.drained()), polled_out);
    // A task that had been polled may have begun a call meanwhile.
    let _ = timeout(Duration::from_secs(5), activities.drained()).await;
    tasks.shutdown().await;
    activities.retire().await?;
    // Sessions say goodbye in tasks of their own.
    sleep(Duration::from_millis(50)).await;
    outcome
}

/// Becomes the worker that serves the home's socket.
async fn lead(home: &Home) -> Result<File> {
    let mut lock = worker_lock(home).take().await?;
    lock.set_len(0)?;
    write!(lock, "{}", std::process::id())?;
    Ok(lock)
}

async fn open_store(home: &Home) -> Result<Store> {
    let (key, source) = match env("ABIDE_SECRET_KEY") {
        Some(key) => (key, "ABIDE_SECRET_KEY".to_owned()),
        None => (read_or_create(&home.key_file(), SecretKey::generate)?, home.key_file().display().to_string()),
    };
    let key = SecretKey::parse(&key)
        .with_context(|| format!("{source} must hold 32 bytes in base64, as from `openssl rand -base64 32`"))?;
    let _only_migrator = home.lock("migration").take().await?;
    Store::open(&home.database(), &home.blobs(), key)
        .await
        .with_context(|| format!("cannot open {}", home.database().display()))
}

fn bind(path: &Path) -> Result<UnixListener> {
    use std::os::unix::fs::FileTypeExt;
    if std::fs::symlink_metadata(path).is_ok_and(|stale| stale.file_type().is_socket()) {
        std::fs::remove_file(path)?;
    }
    UnixListener::bind(path).with_context(|| format!("cannot listen on {}", path.display()))
}

fn on_stop_signals() -> Result<CancellationToken> {
    // A limit on the size of files then shows as an error of the store, as a full disk does.
    let _ = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
    let stopping = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()] {
        let (mut signals, stopping) = (signal(kind)?, stopping.clone());
        tokio::spawn(async move {
            signals.recv().await;
            stopping.cancel();
        });
    }
    Ok(stopping)
}
