//! The activities of the workflow that pushes a plugin.

use std::{sync::Arc, time::Duration};

use abide_documents::{
    Severity,
    plugin::{Options, ParsedPlugin, Report, State},
};
use abide_plugin::{Package, RefusalReasons, refusal_message};
use abide_proto::id::PushId;
use abide_runs::check_approver_rules;
use abide_runtime::{Result, Services};
use abide_store::{Push, PushSource, Store};
use tokio::task::spawn_blocking;

/// Each batch of files holds the database's lock once, and leases must not wait long for it.
const BATCH_FILES: usize = 200;
const BATCH_BYTES: usize = 4 << 20;

/// Checks the push. Returns true if there is something to install, and false if the push has its outcome.
pub(crate) async fn plan(services: &Services, id: PushId) -> Result<bool> {
    let store = &services.store;
    let _reservation = services.reserve_outside_runs().await?;
    let Some(push) = store.push(id).await? else { return Ok(false) };
    let preview = match read(store, id, &push).await? {
        Ok((bundle, _)) => {
            let mut refusal_reasons: RefusalReasons =
                bundle.members.iter().flat_map(|member| push.permissions.refusal_reasons(member)).collect();
            for member in &bundle.members {
                let findings = check_approver_rules(store, &push.org, &member.document, &push.by).await?;
                let errors = findings.into_iter().filter(|finding| finding.severity == Severity::Error);
                refusal_reasons.extend(errors.map(|error| format!("{}: {}", member.path, error.message)));
            }
            match store.preview_plugin_install(&push.org, &bundle).await? {
                Ok(report) if refusal_reasons.is_empty() => Ok(report),
                other => Err([refusal_reasons, other.err().unwrap_or_default()].concat()),
            }
        }
        Err(causes) => Err(causes),
    };
    let outcome = match preview {
        Ok(report) if push.dry_run => Ok(Report { state: State::Planned, ..report }),
        Ok(report) if report.changed || report.state != State::Ready => return Ok(true),
        Ok(unchanged) => Ok(unchanged),
        Err(causes) => Err(refusal_message(&causes)),
    };
    store.settle_push(id, &outcome).await?;
    Ok(false)
}

pub(crate) async fn stage(services: &Services, id: PushId) -> Result<()> {
    let store = &services.store;
    let _reservation = services.reserve_outside_runs().await?;
    let Some(push) = store.push(id).await? else { return Ok(()) };
    let (bundle, package) = match read(store, id, &push).await? {
        Ok(read) => read,
        Err(causes) => return Ok(store.settle_push(id, &Err(refusal_message(&causes))).await?),
    };
    if let Some(package) = package {
        store_package(store, package).await?;
    }
    while !store.stage(id, &push, &bundle).await? {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}

pub(crate) async fn install(store: &Store, id: PushId) -> Result<()> {
    let Some(push) = store.push(id).await? else { return Ok(()) };
    Ok(store.install(id, &push).await?)
}

async fn read(
    store: &Store,
    id: PushId,
    push: &Push,
) -> Result<Result<(ParsedPlugin, Option<Package>), RefusalReasons>> {
    Ok(match &push.origin {
        PushSource::Version { plugin, number } => Ok((store.bundle(plugin, *number).await?, None)),
        PushSource::Upload(options) => {
            let read = unpack(store.upload(id).await?, options.clone()).await;
            match &read {
                Ok((bundle, _)) if !bundle.prefixed && store.is_prefixed(&push.org, &bundle.name).await? => {
                    unpack(store.upload(id).await?, Options { prefix: true, ..options.clone() }).await
                }
                _ => read,
            }
        }
    })
}

async fn unpack(zip: Arc<[u8]>, options: Options) -> Result<(ParsedPlugin, Option<Package>), RefusalReasons> {
    let read =
        move || Package::open(zip).and_then(|package| Ok((abide_plugin::read(&package, &options)?, Some(package))));
    spawn_blocking(read).await.unwrap_or_else(|_| Err(vec!["reading it broke off; the worker's log has more".into()]))
}

/// Stores the package's files. The listing goes last, so a store that has it has all the files.
async fn store_package(store: &Store, package: Package) -> Result<()> {
    let store = store.holding_for(abide_store::ContentHolder::Documents);
    if !store.known_blobs([&package.digest]).await?.is_empty() {
        return Ok(());
    }
    let (sender, mut batches) = tokio::sync::mpsc::channel(1);
    spawn_blocking(move || {
        let mut batch = Vec::new();
        for path in package.listing.keys() {
            batch.push(package.file(path, usize::MAX).expect("it was inflated once before"));
            if batch.len() == BATCH_FILES || batch.iter().map(Vec::len).sum::<usize>() > BATCH_BYTES {
                sender.blocking_send(std::mem::take(&mut batch)).ok()?;
            }
        }
        batch.push(serde_json::to_vec(&package.listing).ok()?);
        sender.blocking_send(batch).ok()
    });
    while let Some(batch) = batches.recv().await {
        store.put_blobs(batch).await?;
    }
    Ok(())
}
