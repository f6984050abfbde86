//! The conversions of documents, and of the status of servers, plugins, schedules and triggers.

use abide_documents::{API_VERSION, Diagnostic, Document, Metadata, Severity, plugin, trigger_status};
use abide_proto::{catalog, run::ScheduleStatus};
use serde_json::{Value, json};

use super::{Convert, Result, field};
use crate as api;

message!(catalog::ConnectReport => api::ConnectReport {
    server, fingerprint, protocol, tools, removed, resource_templates, classified, warnings,
});
message!(catalog::ReportedTool => api::ReportedTool {
    name, requires_approval, source, from_destructive_hint, classifier_gates, repeatable, message, change,
});
message!(catalog::KnownServer => api::KnownServer { name, description, endpoint, protocol, tools });

impl Convert<api::KnownTool> for (catalog::ReportedTool, String) {
    fn into_api(self) -> api::KnownTool {
        api::KnownTool { tool: self.0.into_api(), description: self.1 }
    }

    fn from_api(known: api::KnownTool) -> Result<Self> {
        Ok((field("tool", known.tool)?, known.description))
    }
}

message!(plugin::Report => api::PluginReport {
    name, version, description, digest, state, changed, replaces, members, dropped, needs, warnings, failure, versions,
});
message!(plugin::MemberSummary => api::PluginMember { kind, slug, endpoint });
message!(plugin::Warning => api::PluginWarning { kind, path, message });
message!(plugin::Version => api::PluginVersion { number, version, digest, current, pushed_by, pushed_at });

message!(ScheduleStatus => api::ScheduleStatus { name, target, when, paused, next_at, last_run, last_error });
message!(trigger_status::TriggerStatus => api::TriggerStatus { name, path, scheme, target, sends_event, deliveries });
message!(trigger_status::TriggerDelivery => api::TriggerDelivery {
    at, id, outcome, run, reason, session_key, metadata,
});
message!(trigger_status::TriggerPreview => api::TriggerPreview {
    outcome, reason, kind, target, input, run, session_key, metadata,
});

message!(Metadata => api::ResourceMetadata { name, slug, org, labels, annotations, tags, visibility, id, version });

/// A file may say anything as a document's version. That of a stored resource is a number.
impl Convert<u64> for Value {
    fn into_api(self) -> u64 {
        self.as_u64().unwrap_or_default()
    }

    fn from_api(version: u64) -> Result<Self> {
        Ok(version.into())
    }
}

impl From<Document> for api::Resource {
    fn from(document: Document) -> Self {
        let spec = api::Json::from(&json!(document.spec)["spec"]);
        Self { kind: document.kind().into_api(), metadata: document.metadata.into_api(), spec: Some(spec) }
    }
}

impl api::Resource {
    /// Returns the resource as a document that can be applied again.
    pub fn into_document(self) -> Result<Value> {
        let metadata: Metadata = field("metadata", self.metadata)?;
        let spec: Value = field("spec", self.spec)?;
        Ok(json!({"apiVersion": API_VERSION, "kind": self.kind, "metadata": metadata, "spec": spec}))
    }
}

impl api::apply_request::Skill {
    /// Reads the skill's folder into a document, and sets the document's tags.
    pub fn read(&self) -> abide_documents::ReadResult {
        let files: Vec<_> = (self.files.iter())
            .map(|file| abide_documents::FolderFile {
                path: &file.path,
                content: &file.content,
                executable: file.executable,
            })
            .collect();
        let mut reading = abide_documents::read_folder(&self.name, &self.folder_name, &files);
        reading.documents.iter_mut().for_each(|skill| skill.document.metadata.tags.clone_from(&self.tags));
        reading
    }
}

impl From<Diagnostic> for api::Diagnostic {
    fn from(diagnostic: Diagnostic) -> Self {
        let Diagnostic { severity, file, line, column, message, rendered } = diagnostic;
        Self { is_error: severity == Severity::Error, file, line, column, message, rendered }
    }
}

impl From<api::Diagnostic> for Diagnostic {
    fn from(diagnostic: api::Diagnostic) -> Self {
        let api::Diagnostic { is_error, file, line, column, message, rendered } = diagnostic;
        let severity = if is_error { Severity::Error } else { Severity::Warning };
        Self { severity, file, line, column, message, rendered }
    }
}
