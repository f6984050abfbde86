//! Checks a document's rules for approvers against the organisation's tokens, which say who may approve.

use abide_documents::{Diagnostic, Document, LocatedDocument, Severity, Spec};
use abide_dsl::approver_rule::ApproverRule;
use abide_rules::approval::roster::Roster;
use abide_store::{Result, Store};
use jiff::Timestamp;

/// What is wrong with one rule.
pub struct RuleFinding {
    /// It is an error if nobody could meet the rule.
    pub severity: Severity,
    pub pointer: String,
    pub message: String,
}

/// `by` is the name of whoever applies the document.
pub async fn check_approver_rules(store: &Store, org: &str, document: &Document, by: &str) -> Result<Vec<RuleFinding>> {
    let rules = rules_in(&document.spec);
    if rules.is_empty() {
        return Ok(Vec::new());
    }
    let roster = Roster::new(&store.tokens(org).await?, by, Timestamp::now());
    let mut findings = Vec::new();
    for (at, rule) in rules {
        let pointer = format!("/spec{at}");
        if let Some(message) = roster.refusal(&rule) {
            findings.push(RuleFinding { severity: Severity::Error, pointer, message });
        } else if let Some(message) = roster.warning(&rule) {
            findings.push(RuleFinding { severity: Severity::Warning, pointer, message });
        }
    }
    Ok(findings)
}

pub(super) async fn approver_diagnostics(
    store: &Store,
    org: &str,
    located: &LocatedDocument,
    by: &str,
) -> Result<Vec<Diagnostic>> {
    let findings = check_approver_rules(store, org, &located.document, by).await?;
    Ok(findings.into_iter().map(|found| located.diagnose(found.severity, &found.pointer, found.message)).collect())
}

/// Returns each rule with its place in the spec.
fn rules_in(spec: &Spec) -> Vec<(String, ApproverRule)> {
    let pins = match spec {
        Spec::McpServer(server) => &server.pinned_tool_approvals,
        Spec::Toolset(toolset) => &toolset.pinned_tool_approvals,
        Spec::Workflow(workflow) => {
            return workflow.approver_rules().into_iter().filter(|(_, rule)| rule.is_set()).collect();
        }
        _ => return Vec::new(),
    };
    let with_rule = pins.iter().enumerate().filter(|(_, pin)| pin.rule.is_set());
    with_rule.map(|(index, pin)| (format!("/pinned_tool_approvals/{index}"), pin.rule.clone())).collect()
}
