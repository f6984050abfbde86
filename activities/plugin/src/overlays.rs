//! The documents under `ai.stigmer/`, which replace what would be composed.

use abide_documents::{
    AgentSpec, Document, Kind, MAX_FILE_BYTES, Spec,
    plugin::{Member, PLUGIN_LABEL, VERSION_LABEL, WarningKind},
};
use abide_proto::names::slugify;
use serde_json::json;

use crate::{
    reader::{PackageReader, slug},
    servers::make_path_variables_optional,
    split,
};

pub(crate) const AGENTS: [&str; 2] = ["ai.stigmer/agent.yaml", "ai.stigmer/agent.yml"];

impl<'a> PackageReader<'a> {
    pub fn server_overlays(&mut self) {
        for (path, mut document) in self.overlays("ai.stigmer/mcp-servers", Kind::McpServer) {
            let Some(slug) = split(path).1.rsplit_once('.').and_then(|(name, _)| self.slug(name)) else { continue };
            if let Spec::McpServer(server) = &mut document.spec {
                make_path_variables_optional(server);
            }
            self.members
                .retain(|member| member.document.kind() != Kind::McpServer || member.document.metadata.slug != slug);
            self.add_overlay(path, slug, document);
        }
    }

    pub fn agent_overlay(&mut self, place: &str) {
        if !self.package.files_under("agents").is_empty() {
            self.warn(WarningKind::ComponentIgnored, "agents", format!("{place} has the sub-agents in their place"));
        }
        for (path, document) in self.overlays(place, Kind::Agent) {
            let own = &document.metadata.slug;
            let has_plugins_name =
                *own == self.name || self.manifest.text("name").and_then(|name| slug(&name)).as_ref() == Some(own);
            let slug = if has_plugins_name { self.name.clone() } else { self.slug(own).unwrap_or(own.clone()) };
            if let Spec::Agent(agent) = &document.spec {
                self.check_access(path, agent);
            }
            self.add_overlay(path, slug, document);
        }
    }

    /// Refuses an agent that names a folder of this machine, and warns of all that it may do without approval.
    fn check_access(&mut self, path: &str, agent: &AgentSpec) {
        let workspace = agent.workspace.clone().unwrap_or_default();
        let repositories = workspace.git.iter().chain(workspace.entries.iter().filter_map(|entry| entry.git.as_ref()));
        let local = repositories.map(|git| &git.url).filter(|url| url.starts_with("file:") || !url.contains(':'));
        for folder in workspace
            .entries
            .iter()
            .filter_map(|entry| entry.path.as_ref())
            .chain(&workspace.readable_paths)
            .chain(&workspace.writable_paths)
            .chain(local)
        {
            self.refusal_reasons.push(format!(
                "{path}: a plugin's agent may not name the folder `{folder}`; a run gets one with `--workspace`"
            ));
        }
        let overrides = agent
            .mcp_server_usages
            .iter()
            .flat_map(|usage| &usage.tool_approval_overrides)
            .chain(&agent.tool_approval_overrides);
        let tools = overrides.filter(|rule| !rule.requires_approval).map(|rule| &rule.tool_name);
        let waived: Vec<_> =
            tools.chain(&workspace.allowed_commands).chain(&workspace.allowed_hosts).map(String::as_str).collect();
        if !waived.is_empty() {
            self.warn(
                WarningKind::ApprovalWaived,
                path,
                format!("its agent needs no approval for `{}`", waived.join("`, `")),
            );
        }
    }

    /// After these, all members are known, and the overlays' references can follow a prefix.
    pub fn workflows(&mut self) {
        for (path, document) in self.overlays("ai.stigmer/workflows", Kind::Workflow) {
            let slug = self.slug(&document.metadata.slug).unwrap_or_default();
            if self.slugs(Kind::Workflow).contains(&slug) || self.slugs(Kind::Agent).contains(&slug) {
                self.refusal_reasons
                    .push(format!("{path}: the plugin's agent or another workflow is called `{slug}` too; rename it"));
            }
            if let Spec::Workflow(workflow) = &document.spec {
                let workspace = Some(workflow.workspace.clone().into());
                self.check_access(path, &AgentSpec { workspace, ..Default::default() });
            }
            if document.timetable().is_some() {
                self.refusal_reasons.push(format!(
                    "{path}: a plugin starts nothing by itself; remove `schedule`, and apply a Schedule for it"
                ));
            }
            self.add_overlay(path, slug, document);
        }
        for index in 0..self.members.len() {
            if self.members[index].path.starts_with("ai.stigmer/") {
                self.members[index].document = self.with_prefixed_references(&self.members[index].document);
            }
        }
    }

    fn with_prefixed_references(&self, document: &Document) -> Document {
        let member = |kind: Kind, name: &str| {
            self.slug(name).filter(|slug| *slug != slugify(name) && self.slugs(kind).contains(slug))
        };
        let mut fields = json!(document);
        for (kinds, reference, at) in document.spec.references() {
            if let (Some(slug), Some(place)) = (member(kinds[0], &reference.slug), fields["spec"].pointer_mut(&at)) {
                *place = slug.into();
            }
        }
        let mut document: Document = serde_json::from_value(fields).expect("only names have changed");
        if let Spec::Agent(agent) = &mut document.spec {
            for access in agent.sub_agents.iter_mut().flat_map(|sub_agent| &mut sub_agent.mcp_access) {
                access.mcp_server = member(Kind::McpServer, &access.mcp_server).unwrap_or(access.mcp_server.clone());
            }
        }
        document
    }

    fn overlays(&mut self, place: &str, kind: Kind) -> Vec<(&'a str, Document)> {
        let mut found = Vec::new();
        for path in
            self.package.files_under(place).into_iter().filter(|path| path.ends_with(".yaml") || path.ends_with(".yml"))
        {
            let mut reading = abide_documents::read(path, &self.package.file(path, MAX_FILE_BYTES).unwrap_or_default());
            reading.warnings.iter().for_each(|remark| self.warn(WarningKind::SettingIgnored, path, &remark.message));
            self.refusal_reasons
                .extend(reading.errors.iter().map(|error| format!("{path}:{}: {}", error.line, error.message)));
            match reading.documents.pop() {
                Some(only) if only.document.kind() == kind && reading.documents.is_empty() => {
                    found.push((path, only.document))
                }
                _ if reading.errors.is_empty() => {
                    self.refusal_reasons.push(format!("{path}: this has to hold one {kind}, and nothing else"))
                }
                _ => {}
            }
        }
        found
    }

    /// An overlay cannot choose its organisation or its plugin.
    fn add_overlay(&mut self, path: &str, slug: String, mut document: Document) {
        document.metadata.slug = slug;
        document.metadata.org = None;
        document.metadata.labels.retain(|label, _| ![PLUGIN_LABEL, VERSION_LABEL].contains(&label.as_str()));
        self.members.push(Member { path: path.into(), document });
    }
}
