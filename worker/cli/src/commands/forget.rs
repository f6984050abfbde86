//! `abide forget`.

use abide_api::ForgetRequest;
use anyhow::Result;
use clap::Args;

use super::admin::api;
use crate::{exit::Exit, globals::Globals, output, values::metadata_pairs};

#[derive(Args)]
pub struct ForgetArgs {
    #[command(flatten)]
    customer: CustomerArgs,
    /// Erase them. Without this, the command only says what would go
    #[arg(long)]
    yes: bool,
}

#[derive(Args)]
#[group(required = true)]
struct CustomerArgs {
    /// The sessions that have this metadata. With several, a session must have all
    #[arg(long, value_name = "KEY=VALUE")]
    metadata: Vec<String>,
    /// The sessions of this end user
    #[arg(long, value_name = "ID")]
    end_user: Option<String>,
}

pub async fn forget(globals: &Globals, ForgetArgs { customer, yes }: ForgetArgs) -> Result<Exit> {
    let mut metadata = metadata_pairs(&customer.metadata)?;
    metadata.extend(customer.end_user.map(|id| (abide_proto::actor::END_USER_KEY.into(), id)));
    let request = ForgetRequest { org: globals.org.clone(), metadata, confirm: yes };
    let report = api(globals).await?.forget(request).await?.into_inner();
    if globals.json {
        output::json(&abide_api::json::message_to_value(&report)?);
    } else if report.erased {
        output::out(format_args!("Erased {}.", report.summary()));
        output::note(format_args!("The audit log has this as {}.", output::line(&report.audit_name)));
    } else {
        output::out(format_args!("Would erase {}.", report.summary()));
        output::note("Nothing was changed. Add --yes to erase them, which cannot be undone.");
    }
    Ok(Exit::Done)
}
