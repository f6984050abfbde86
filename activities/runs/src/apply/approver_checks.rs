//! Checks rules for approvers against the organisation's tokens, which say who is who.

use std::collections::BTreeSet;

use abide_documents::{Diagnostic, LocatedDocument, Severity, Spec, ToolPin};
use abide_dsl::approver_rule::GROUP_PREFIX;
use abide_proto::access::Permission;
use abide_store::Store;

use crate::Result;

fn pins(located: &LocatedDocument) -> &[ToolPin] {
    match &located.document.spec {
        Spec::McpServer(server) => &server.pinned_tool_approvals,
        Spec::Toolset(toolset) => &toolset.pinned_tool_approvals,
        _ => &[],
    }
}

/// Refuses a quorum that is met only by counting one person's id and email as two people.
pub(super) async fn unreachable_quorums(store: &Store, org: &str, located: &LocatedDocument) -> Result<Vec<Diagnostic>> {
    let mut errors = Vec::new();
    for (index, pin) in pins(located).iter().enumerate() {
        let Some(names) = pin.rule.named_people() else { continue };
        let mut people = BTreeSet::new();
        for name in names {
            let mut all_names = store.other_names(org, name).await?;
            all_names.insert(name.to_owned());
            people.insert(all_names);
        }
        if let Some(why) = pin.rule.quorum_fault(people.len()) {
            let at = format!("/spec/pinned_tool_approvals/{index}/quorum");
            errors.push(located.diagnose(Severity::Error, &at, format!("{why}, under several ids or emails")));
        }
    }
    Ok(errors)
}

/// Warns of groups in which nobody may approve. That is no error, since tokens may be made after the rule.
pub(super) async fn empty_groups(store: &Store, org: &str, located: &LocatedDocument) -> Result<Vec<Diagnostic>> {
    let mut warnings = Vec::new();
    for (index, pin) in pins(located).iter().enumerate() {
        let names = pin.rule.approvers.iter().flatten().chain(&pin.rule.widen_to);
        for group in names.filter_map(|name| name.strip_prefix(GROUP_PREFIX)) {
            let has_approver = store.tokens(org).await?.iter().any(|token| {
                let may_approve = token.permissions.iter().any(|held| held.includes(Permission::Approve));
                may_approve && token.revoked_at.is_none() && token.groups.contains(group)
            });
            if !has_approver {
                let why = format!("no token with the permission `approve` is in the group `{group}` yet");
                warnings.push(located.diagnose(Severity::Warning, &format!("/spec/pinned_tool_approvals/{index}"), why));
            }
        }
    }
    Ok(warnings)
}
