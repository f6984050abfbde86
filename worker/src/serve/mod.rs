//! The worker process: Temporal's workers, the API, and the loops between the store and Temporal.

mod api_access;
mod approval_posts;
mod availability;
mod console;
mod fail_over;
mod http;
mod listeners;
mod login_pages;
mod monitor;
mod notifier;
mod outbox;
mod pairing;
mod pollers;
mod reconciler;
mod retention;
mod schedules;
mod temporal;
mod temporal_settings;
mod trigger_webhooks;
mod webhooks;

use std::{fs::File, io::Write, path::PathBuf, sync::Arc, time::Duration};

use abide_activities::Activities;
use abide_documents::variables::Providers;
use abide_runs::Runs;
use abide_service::{Api, Bearer};
use abide_store::{Keys, Store, StoreLocation};
use abide_telemetry::Exporter;
use abide_workspace::WorkspaceRoot;
use anyhow::{Context, Result, anyhow, ensure};
use api_access::ThisWorker;
use listeners::{bind_socket, serve_socket};
use temporal::Temporal;
pub use temporal::check_cluster;
use tokio::{
    signal::unix::{SignalKind, signal},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    env,
    local::{
        config::Config,
        daemon::worker_lock,
        dev_server::DevServer,
        home::{Home, read_or_create},
    },
};

pub const READY_MESSAGE: &str = "the worker is ready";

pub struct Options {
    pub background: bool,
    /// A socket of this worker's own, beside the home's.
    pub listen: Option<PathBuf>,
    pub json_ready_line: bool,
}

pub async fn run(home: Home, options: Options) -> Result<()> {
    if options.background {
        // A new session is out of reach of the terminal's Ctrl-C and hang-up.
        rustix::process::setsid()?;
    }
    monitor::start_logging()?;
    let stopping = on_stop_signals()?;

    // Those who only ask whether a worker runs hold the lock for an instant.
    let lock = timeout(Duration::from_millis(500), become_leader(&home)).await.ok().transpose()?;
    if lock.is_none() && options.background {
        return Ok(());
    }
    let member = home.lock("workers").share().await?;
    let exporter = Exporter::start().await.map_err(|why| anyhow!(why))?;
    let served = serve(&home, &options, lock.is_some(), &stopping).await;
    if let Some(exporter) = exporter {
        exporter.finish().await;
    }
    drop(member);
    // The last worker of a home stops the dev server.
    if let Some(_alone) = home.lock("workers").try_take()? {
        DevServer(&home).stop().await?;
    }
    served
}

async fn serve(home: &Home, options: &Options, is_leader: bool, stopping: &CancellationToken) -> Result<()> {
    let config = Config::load(home)?;
    config.install_egress_guard()?;
    let notify = config.notify()?;
    let tcp = config.api.bind(home.path()).await?;
    let console = Arc::new(config.console()?);
    let temporal_ui = config.temporal_ui()?;
    let console_listener = if is_leader { console.bind(home).await? } else { None };
    let http_config = Arc::new(config.http()?);
    let configured_http = http_config.bind_configured(&config.api, home.path()).await?;
    let default_http = if is_leader { http_config.bind_default(home).await? } else { None };
    let http_address = configured_http.as_ref().map(|bound| bound.url.clone()).or(http_config.default_address(home));
    let webhooks = webhooks::Listener::bind(config.webhooks_listen).await?;
    let store = open_store(home).await?;
    let mut settings = config.settings(home, &store).await?;
    let mut endings = store.endings();
    reconciler::repair_inbox(&store).await;
    let (monitor, telemetry) = match config.metrics_listen {
        Some(address) => Some(monitor::Monitor::bind(address).await?),
        None => None,
    }
    .unzip();
    let Some(temporal) = stopping.run_until_cancelled(Temporal::connect(home, &store)).await.transpose()? else {
        return Ok(());
    };
    if let Some(sandboxes) = &mut settings.sandboxes {
        sandboxes.network_check = config.sandbox_network_check(&temporal.address).await?;
    }
    let executor = Arc::new(abide_executor::LocalExecutor::new(std::env::current_exe()?));
    let runs = Runs {
        store: store.clone(),
        providers: Providers { names: settings.registry.run_variables(), values: settings.providers.clone() },
        notify: notify.clone(),
        allows_local_access: settings.allow_stdio,
        task_queues: config.task_queue_policy(),
        workspace_root: WorkspaceRoot::new(home.path().into()),
    };
    let activities =
        Activities::new(runs.clone(), executor.clone(), abide_llm::Client::new(config.stall()), settings).await?;
    let workers = pollers::Pollers::new(
        temporal.client.clone(),
        activities.clone(),
        telemetry.unwrap_or_default(),
        config.pin_runs,
    )?
    .run(config.renew_pollers_after, stopping.clone());

    let mut tasks: JoinSet<Result<()>> = JoinSet::new();
    let hosting = activities.clone();
    tasks.spawn(async move { match hosting.keep_hosting().await {} });
    let measuring = activities.clone();
    tasks.spawn(async move { match measuring.watch_memory().await {} });
    if let Some(sandboxes) = activities.sandboxes().cloned() {
        tasks.spawn(async move { match sandboxes.reap().await {} });
    }
    tasks.spawn(outbox::deliver(store.clone(), temporal.clone()));
    tasks.spawn(fail_over::run(store.clone(), temporal.clone(), activities.clone()));
    tasks.spawn(reconciler::run(store.clone(), temporal.clone()));
    tasks.spawn(retention::apply(store.clone(), temporal.clone()));
    tasks.spawn(retention::remove_leftovers(runs.clone()));
    tasks.spawn(reconciler::keep_repairing_inbox(store.clone()));
    tasks.spawn(reconciler::keep_tagging_older_runs(store.clone()));
    tasks.spawn(schedules::follow_zone_rules(store.clone(), temporal.clone()));
    tasks.spawn(temporal.clone().supervise(home.clone(), store.clone()));
    if let Some(count) = temporal.progress_count.clone() {
        tasks.spawn(count.keep_raising(store.clone()));
    }

    let run_url = config.run_url.clone().or(console.address(home).map(|address| address + "/runs/{run}"));
    tasks.spawn(approval_posts::send(runs.clone(), run_url.clone()));
    let workers_webhook = notify.as_ref().and_then(|notify| notify.webhook.clone());
    tasks
        .spawn(notifier::Notifier { store: store.clone(), executor: executor.clone(), run_url, workers_webhook }.run());

    let token = read_or_create(&home.token_file(), Keys::generate)?;
    let worker = ThisWorker {
        home: home.clone(),
        temporal: temporal.clone(),
        activities: activities.clone(),
        background: options.background,
        api_address: tcp.as_ref().map(|tcp| tcp.url.clone()),
        metrics_address: monitor.as_ref().map(|monitor| monitor.url.clone()),
        webhooks_address: webhooks.as_ref().map(|listener| listener.url.clone()),
        console: console.clone(),
        http: http_config.clone(),
        http_address: http_address.clone(),
        temporal_ui,
    };
    let ready = serde_json::json!({
        "running": true, "pid": std::process::id(), "temporal_address": temporal.address,
        "api_address": worker.api_address, "metrics_address": worker.metrics_address, "webhooks_address": worker.webhooks_address,
        "http": http_address,
    });
    if let Some(address) = &http_address {
        store.set_login_pages(format!("{address}/login"));
    }
    let api = Api {
        store: store.clone(),
        runs: runs.clone(),
        activities: activities.clone(),
        temporal: Arc::new(temporal.clone()),
        worker: Arc::new(worker),
        bearer: Bearer::owner(config.owner()),
        executor,
        stopping: stopping.clone(),
    };
    if let Some(tcp) = tcp {
        if runs.allows_local_access {
            tracing::warn!(
                "whoever may apply or run can use this machine's files and programs; for others than yourself, set `mode = \"cloud\"` in config.toml"
            );
        }
        tracing::info!(address = tcp.url, "the API listens");
        tasks.spawn(listeners::serve_tcp(tcp, api.clone()));
    }
    if let Some(monitor) = monitor {
        tasks.spawn(monitor.serve(api.clone()));
    }
    if let Some(webhooks) = webhooks {
        tasks.spawn(webhooks.serve(api.clone()));
    }
    if let Some(path) = &options.listen {
        tasks.spawn(serve_socket(listeners::bind_own_socket(path).await?, api.clone(), token.clone()));
    }
    tasks.spawn(http::serve(configured_http, api.clone(), token.clone()));
    if is_leader {
        tasks.spawn(http::serve(default_http, api.clone(), token.clone()));
        tasks.spawn(console::serve(console_listener, api.clone()));
        tasks.spawn(serve_socket(bind_socket(&home.socket()?)?, api, token));
    } else {
        tracing::info!("another worker serves this home's socket; this one takes over when that one is gone");
        let home = home.clone();
        tasks.spawn(async move {
            let _lock = become_leader(&home).await?;
            let pages = console::serve(console.bind(&home).await?, api.clone());
            let requests = http::serve(http_config.bind_default(&home).await?, api.clone(), token.clone());
            tokio::try_join!(pages, requests, serve_socket(bind_socket(&home.socket()?)?, api, token)).map(drop)
        });
    }
    tracing::info!(home = %home.path().display(), temporal = temporal.address, "{READY_MESSAGE}");
    if options.json_ready_line {
        println!("{ready}");
    }

    let work = work_until_stopped(workers, tasks, &activities, config.drain_limit(), stopping);
    let outcome = tokio::select! {
        outcome = work => outcome,
        () = monitor::report_endings(&store, &mut endings) => Ok(()),
    };
    endings.close();
    monitor::report_endings(&store, &mut endings).await;
    outcome
}

async fn work_until_stopped(
    workers: impl Future<Output = Result<()>>,
    mut tasks: JoinSet<Result<()>>,
    activities: &Activities,
    drain_limit: Duration,
    stopping: &CancellationToken,
) -> Result<()> {
    let mut workers = std::pin::pin!(workers);
    let outcome = tokio::select! {
        biased;
        () = stopping.cancelled() => Ok(()),
        Some(ended) = tasks.join_next() => ended?,
        ended = &mut workers => return ended,
    };
    tracing::info!(
        "stopping; tool calls in flight have {} s to finish, and so have model calls",
        drain_limit.as_secs()
    );
    stopping.cancel();
    let polled_out = async { _ = timeout(Duration::from_secs(2), workers).await };
    let _ = tokio::join!(timeout(drain_limit, activities.drained()), polled_out);
    // A task that had been polled may have begun a call meanwhile.
    let _ = timeout(Duration::from_secs(5), activities.drained()).await;
    tasks.shutdown().await;
    activities.retire().await?;
    // MCP sessions close in tasks of their own.
    sleep(Duration::from_millis(50)).await;
    outcome
}

/// Becomes the worker that serves the home's socket.
async fn become_leader(home: &Home) -> Result<File> {
    let mut lock = worker_lock(home).take().await?;
    lock.set_len(0)?;
    write!(lock, "{}", std::process::id())?;
    Ok(lock)
}

async fn open_store(home: &Home) -> Result<Store> {
    check_store_variables()?;
    let (keys, source) = match env("ABIDE_SECRET_KEY") {
        Some(keys) => (keys, "ABIDE_SECRET_KEY".to_owned()),
        None => (read_or_create(&home.key_file(), Keys::generate)?, home.key_file().display().to_string()),
    };
    let keys = parse_keys(&keys, &source)?;
    let _only_migrator = home.lock("migration").take().await?;
    let database_url = env("ABIDE_DATABASE_URL");
    let blob_url = env("ABIDE_BLOB_URL");
    let place =
        StoreLocation { home: home.path(), database_url: database_url.as_deref(), blob_url: blob_url.as_deref() };
    Store::open(place, keys).await.with_context(|| format!("cannot open {}", store_name(home)))
}

pub fn check_store_variables() -> Result<()> {
    let Some(url) = env("ABIDE_DATABASE_URL") else { return Ok(()) };
    ensure!(url.starts_with("postgres"), "ABIDE_DATABASE_URL must be like postgres://USER:PASSWORD@HOST/DATABASE");
    let lacking = ["ABIDE_BLOB_URL", "ABIDE_SECRET_KEY"].into_iter().find(|name| env(name).is_none());
    lacking.map_or(Ok(()), |name| Err(anyhow!("workers that share a database also share {name}; set it")))
}

/// `source` names the variable or the file that held the text.
pub fn parse_keys(text: &str, source: &str) -> Result<Keys> {
    Keys::parse(text)
        .with_context(|| format!("{source} must hold 32 bytes in base64, as from `openssl rand -base64 32`"))
}

/// This leaves the store's address out, since that may hold a password.
pub fn store_name(home: &Home) -> String {
    if env("ABIDE_DATABASE_URL").is_some() || env("ABIDE_BLOB_URL").is_some() {
        "the store at ABIDE_DATABASE_URL and ABIDE_BLOB_URL".into()
    } else {
        home.database().display().to_string()
    }
}

pub fn on_stop_signals() -> Result<CancellationToken> {
    // A limit on the size of files then shows as an error of the store, as a full disk does.
    let _ = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
    let stopping = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()] {
        let mut signals = signal(kind)?;
        let stopping = stopping.clone();
        tokio::spawn(async move {
            signals.recv().await;
            stopping.cancel();
        });
    }
    Ok(stopping)
}
