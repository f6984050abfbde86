//! `abide inbox`, and the decisions.

use abide_proto::{
    api::{DecideRequest, ListInboxRequest},
    run::{Approval, Decision, Waiting},
};
use anyhow::Result;
use serde_json::json;

use super::{
    Exit, Globals,
    door::Door,
    output::{self, line, short},
    render,
};

pub async fn list(globals: &Globals) -> Result<Exit> {
    let approvals =
        Door::api().await?.list_inbox(ListInboxRequest { org: globals.org.clone() }).await?.into_inner().approvals;
    let approvals = approvals.into_iter().map(Approval::try_from).collect::<Result<Vec<_>, _>>()?;
    if globals.json {
        output::json(&Waiting { approvals });
    } else if approvals.is_empty() {
        output::note("Nothing waits for you.");
    } else {
        approvals.iter().for_each(|approval| output::out(render::approval(approval) + "\n"));
        output::note(format_args!(
            "Decide with `{}`, `reject ID -m REASON` or `skip ID`.",
            globals.suggest("approve ID")
        ));
    }
    Ok(Exit::Done)
}

pub async fn decide(globals: &Globals, approval: String, decision: Decision, comment: Option<String>) -> Result<Exit> {
    let request = DecideRequest { org: globals.org.clone(), approval, decision: decision.to_string(), comment };
    let approval: Approval =
        Door::api().await?.decide(request).await?.into_inner().approval.unwrap_or_default().try_into()?;
    if globals.json {
        let mut decided = json!(approval);
        decided["decision"] = json!(decision);
        output::json(&decided);
    } else {
        let attach = globals.suggest(format_args!("attach {}", short(approval.run)));
        output::out(format_args!(
            "{}/{} is {decision}. Follow its run with `{attach}`.",
            approval.server,
            line(&approval.tool)
        ));
    }
    Ok(Exit::Done)
}
