//! Reads files into documents, with all their diagnostics.

#[cfg(test)]
mod property_tests;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc};

use abide_dsl::ValidationError;
use abide_proto::names::{nearest, slug_of_name, slugify};
use heck::ToSnakeCase;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    agent::AgentSpec,
    channel::ChannelSpec,
    client_config,
    conform::{SchemaChecker, untyped},
    datastore::DatastoreSpec,
    diagnostic::{Diagnostic, Finding, Severity, SourceFile, Span},
    document::{API_VERSION, Document, Spec},
    environment::EnvironmentSpec,
    json_comments,
    kind::Kind,
    mcp_server::McpServerSpec,
    metadata::{MAX_SLUG_LENGTH, Metadata},
    organization::OrganizationSpec,
    schedule::ScheduleSpec,
    schema,
    schema::Envelope,
    skill::{SkillSpec, default_skills},
    skill_folder::{FolderFile, SKILL_FILE, read_skill},
    toolset::ToolsetSpec,
    tree,
    tree::{Node, Shape},
    trigger::TriggerSpec,
    workflow::WorkflowSpec,
};

const MAX_DIAGNOSTICS: usize = 50;

/// The valid documents of a file, and what is wrong with the others.
#[derive(Debug, Default)]
pub struct ReadResult {
    pub documents: Vec<LocatedDocument>,
    pub errors: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
}

/// A document, with the positions of its values in its file.
#[derive(Debug)]
pub struct LocatedDocument {
    pub document: Document,
    file: Arc<SourceFile>,
    spans: BTreeMap<String, Span>,
    /// Whether it is an entry in the configuration of another MCP client.
    is_from_client: bool,
}

impl LocatedDocument {
    /// Returns the folder where its relative paths start, given the folder of its file.
    pub fn base_folder<'a>(&self, file_folder: &'a str) -> &'a str {
        if self.is_from_client { client_config::project_folder(file_folder) } else { file_folder }
    }

    /// A diagnostic about the value at a JSON pointer, or else about the nearest thing around it.
    pub fn diagnose(&self, severity: Severity, pointer: &str, message: String) -> Diagnostic {
        self.file.diagnose(severity, (span_of(&self.spans, pointer), message))
    }

    /// A warning for each field that a run would be refused over.
    fn unsupported(&self) -> Vec<Diagnostic> {
        let fields = match &self.document.spec {
            Spec::Agent(agent) => agent.unsupported(),
            _ => Vec::new(),
        };
        let warn = |field: &str| {
            let path = field.split([':', '[']).next().unwrap_or(field).replace('.', "/");
            let message = format!("this version does not support `{field}`, and refuses runs that use it");
            self.diagnose(Severity::Warning, &format!("/spec/{path}"), message)
        };
        fields.iter().map(|field| warn(field)).collect()
    }
}

/// An error for each document that names the same resource as an earlier one.
pub fn duplicates(documents: &[LocatedDocument], default_org: &str) -> Vec<Diagnostic> {
    let mut seen = BTreeMap::new();
    let repeated = documents.iter().filter_map(|located| {
        let kind = located.document.kind();
        let metadata = &located.document.metadata;
        let first =
            seen.insert((metadata.org.as_deref().unwrap_or(default_org), kind, &metadata.slug), &located.file.name)?;
        let message = format!("the {kind} `{}` is defined in {first} already; rename or remove one", metadata.slug);
        Some(located.diagnose(Severity::Error, "/metadata/name", message))
    });
    repeated.collect()
}

/// A warning for each reference that names none of these documents, but nearly one. Only a store can judge the others.
pub fn misspelt_references(documents: &[LocatedDocument], default_org: &str) -> Vec<Diagnostic> {
    let mut warnings = Vec::new();
    for located @ LocatedDocument { document: user, .. } in documents {
        let org = user.metadata.org.as_deref().unwrap_or(default_org);
        let of_org = documents
            .iter()
            .map(|other| &other.document)
            .filter(|other| other.metadata.org.as_deref().unwrap_or(default_org) == org);
        for (kinds, reference, at) in user.spec.references() {
            let slug = slugify(&reference.slug);
            let is_built_in = kinds == [Kind::Skill] && default_skills().contains_key(&slug);
            if is_built_in || of_org.clone().any(|other| other.is_one_of(&kinds, &reference)) {
                continue;
            }
            let others = of_org.clone().filter(|other| kinds.contains(&other.kind()) && !std::ptr::eq(*other, user));
            if let Some(near) = nearest(&slug, others.map(|other| other.metadata.slug.as_str())) {
                let message =
                    format!("`{slug}` is not in these files, so it has to be applied already; did you mean `{near}`?");
                warnings.push(located.diagnose(Severity::Warning, &format!("/spec{at}"), message));
            }
        }
    }
    warnings
}

pub fn read(file_name: &str, bytes: &[u8]) -> ReadResult {
    read_in_project(file_name, bytes, None)
}

/// `project` is the value of `${workspaceFolder}`, in case the file is another MCP client's configuration.
pub fn read_in_project(file_name: &str, bytes: &[u8], project: Option<&str>) -> ReadResult {
    let (file, roots, mut findings) = open(file_name, bytes);
    let file = Arc::new(file);
    let mut documents = Vec::new();
    let mut notes = Vec::new();
    for root in &roots {
        let mut checker = SchemaChecker::default();
        let servers = if root.entry("kind").is_none() { client_servers(root) } else { None };
        let is_from_client = servers.is_some();
        let mut keep = |document: Option<Document>, checker: SchemaChecker| {
            if let Some(document) = document
                && checker.findings.is_empty()
            {
                documents.push(LocatedDocument { document, file: file.clone(), spans: checker.spans, is_from_client });
            }
            findings.extend(checker.findings);
        };
        match servers {
            Some(servers) if servers.is_empty() => {
                checker.findings.push((root.span.clone(), "`mcpServers` names no server".to_owned()));
                keep(None, checker);
            }
            Some(servers) => {
                for (index, server) in servers.iter().enumerate() {
                    if servers[..index].iter().any(|earlier| earlier.key == server.key) {
                        notes.push((
                            server.key_span.clone(),
                            format!("an earlier server is called `{}` too, so this one is left out", server.key),
                        ));
                        continue;
                    }
                    let mut checker = SchemaChecker::default();
                    keep(client_server(server, project, &mut checker, &mut notes), checker);
                }
            }
            None => keep(document(root, &mut checker), checker),
        }
    }
    let warnings = notes.into_iter().take(MAX_DIAGNOSTICS).map(|note| file.diagnose(Severity::Warning, note));
    let warnings = warnings.chain(documents.iter().flat_map(LocatedDocument::unsupported)).collect();
    ReadResult { documents, errors: diagnose(&file, findings), warnings }
}

/// Reads a skill's folder. `name` is the path of its SKILL.md, as diagnostics are to show it.
pub fn read_folder(name: &str, folder: &str, files: &[FolderFile<'_>]) -> ReadResult {
    let main = files.iter().find(|file| file.path == SKILL_FILE).map(|file| file.content).unwrap_or_default();
    let text = tree::decode(main).unwrap_or_else(|(text, _)| text);
    let file = Arc::new(SourceFile { name: name.to_owned(), text });
    match read_skill(folder, files) {
        Err(why) => ReadResult { errors: diagnose(&file, vec![(0..0, why)]), ..Default::default() },
        Ok((document, notes)) => ReadResult {
            warnings: notes.into_iter().map(|note| file.diagnose(Severity::Warning, (0..0, note))).collect(),
            documents: vec![LocatedDocument { document, file, spans: BTreeMap::new(), is_from_client: false }],
            errors: Vec::new(),
        },
    }
}

/// The servers of an MCP client's configuration, or `None` for any other file. VS Code says `servers`, and Claude Code
/// keeps more under each project.
fn client_servers(root: &Node) -> Option<Vec<&tree::MapEntry>> {
    fn entries(entry: &tree::MapEntry) -> &[tree::MapEntry] {
        if let Shape::Map(entries) = &entry.value.shape { entries } else { &[] }
    }
    let projects =
        root.entry("projects").into_iter().flat_map(entries).map(|project| project.value.entry("mcpServers"));
    let lists: Vec<_> =
        [root.entry("mcpServers"), root.entry("servers")].into_iter().chain(projects).flatten().collect();
    (!lists.is_empty()).then(|| lists.into_iter().flat_map(entries).collect())
}

/// Reads one entry of `mcpServers`. Each client adds settings of its own, so unknown ones are only warnings.
fn client_server(
    entry: &tree::MapEntry,
    project: Option<&str>,
    checker: &mut SchemaChecker,
    notes: &mut Vec<Finding>,
) -> Option<Document> {
    let schema = schema::of::<client_config::ClientServer>();
    let (known, foreign) = entry.value.split(|key| schema["properties"].get(key.to_snake_case()).is_some());
    notes.extend(foreign.into_iter().map(|other| {
        (other.key_span, format!("abide does not use `{}`{}", other.key, client_config::alternative(&other.key)))
    }));
    let conformed = checker.conform(&known, &schema, &format!("/{}", entry.key))?;
    let mut server: client_config::ClientServer = typed(conformed, &entry.key_span, checker)?;
    if let Some(project) = project {
        server.fill_workspace_folder(project);
    }
    let place = || entry.key_span.clone();
    if server.disabled {
        notes.push((place(), format!("`{}` is disabled, so it is left out", entry.key)));
        return None;
    }
    let slug = slug_of_name(&entry.key);
    if slug.is_empty() || slug.len() > MAX_SLUG_LENGTH {
        notes.push((
            place(),
            format!("this server is left out; rename it to 1 to {MAX_SLUG_LENGTH} of a-z, 0-9 and `-`"),
        ));
        return None;
    }
    let spec = server.into_spec(&slug);
    let reword = |fault: ValidationError| {
        if fault.at.is_empty() { "a server needs `command` or `url`".into() } else { fault.message }
    };
    checker.findings.extend(spec.check().into_iter().map(|fault| (place(), reword(fault))));
    checker.spans.insert(String::new(), place());
    Some(Document {
        metadata: Metadata { name: entry.key.clone(), slug, ..Default::default() },
        spec: Spec::McpServer(Box::new(spec)),
    })
}

/// Reads a file that is not a resource, such as a script.
pub fn read_as<T: DeserializeOwned + schemars::JsonSchema>(
    file_name: &str,
    bytes: &[u8],
) -> Result<T, Vec<Diagnostic>> {
    let (file, roots, mut findings) = open(file_name, bytes);
    let mut checker = SchemaChecker::default();
    let value = roots.first().and_then(|root| {
        let conformed = checker.conform(root, &schema::of::<T>(), "")?;
        typed::<T>(conformed, &root.span, &mut checker)
    });
    findings.extend(checker.findings);
    findings
        .extend(roots.get(1).map(|second| (second.span.clone(), "this file may hold only one document".to_owned())));
    match value {
        Some(value) if findings.is_empty() => Ok(value),
        _ => Err(diagnose(&file, findings)),
    }
}

/// Reads JSON or YAML that has no schema and may be large, such as an OpenAPI document. The error says what is wrong, and where.
pub fn read_value(bytes: &[u8], max_bytes: usize) -> Result<Value, String> {
    if bytes.len() > max_bytes {
        return Err(format!("it is over the limit of {} MiB", max_bytes >> 20));
    }
    let describe = |text: &str, (span, message): Finding| {
        let line = text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1;
        format!("line {line}: {message}")
    };
    let text = tree::decode_any_size(bytes).map_err(|(text, finding)| describe(&text, finding))?;
    // JSON is also YAML, but its own parser is many times as fast.
    if let Ok(value) = abide_proto::broken_unicode::repair(text.as_bytes()).parse() {
        return Ok(value);
    }
    let mut findings = Vec::new();
    let roots = tree::parse_within(&json_comments::blanked(&text), max_bytes, &mut findings);
    match (findings.into_iter().next(), &roots[..]) {
        (Some(finding), _) => Err(describe(&text, finding)),
        (None, [root]) => Ok(untyped(root)),
        (None, []) => Err("it is empty".into()),
        (None, _) => Err("it holds more than one document".into()),
    }
}

fn open(file_name: &str, bytes: &[u8]) -> (SourceFile, Vec<std::rc::Rc<Node>>, Vec<Finding>) {
    let mut findings = Vec::new();
    let (roots, text) = match tree::decode(bytes) {
        Ok(text) => (tree::parse(&json_comments::blanked(&text), &mut findings), text),
        Err((text, finding)) => {
            findings.push(finding);
            (Vec::new(), text)
        }
    };
    if roots.is_empty() && findings.is_empty() {
        findings.push((0..0, "the file holds no document".into()));
    }
    (SourceFile { name: file_name.to_owned(), text }, roots, findings)
}

fn diagnose(file: &SourceFile, mut findings: Vec<Finding>) -> Vec<Diagnostic> {
    findings.sort_by_key(|(span, _)| span.start);
    if findings.len() > MAX_DIAGNOSTICS {
        let more = findings.len() - MAX_DIAGNOSTICS;
        findings.truncate(MAX_DIAGNOSTICS + 1);
        findings[MAX_DIAGNOSTICS].1 = format!("{more} more errors, from here on, are not shown");
    }
    findings.into_iter().map(|finding| file.diagnose(Severity::Error, finding)).collect()
}

fn document(root: &Node, checker: &mut SchemaChecker) -> Option<Document> {
    let is_plain_workflow =
        root.entry("kind").is_none() && (root.entry("document").is_some() || root.entry("do").is_some());
    let kind = if is_plain_workflow {
        Kind::Workflow
    } else {
        kind_of(root).map_err(|finding| checker.findings.push(finding)).ok()?
    };
    let envelope: Envelope<Value> = if is_plain_workflow {
        checker.spans.insert(String::new(), root.span.clone());
        let spec = checker.conform(root, &schema::of::<WorkflowSpec>(), "/spec")?;
        if spec["document"].is_null() {
            checker
                .findings
                .push((root.span.clone(), "a workflow begins with `document: {dsl: 1.0.0, name: …}`".into()));
        }
        let name = spec["document"]["name"].as_str().unwrap_or("unnamed").to_owned();
        Envelope { api_version: None, metadata: Metadata { name, ..Default::default() }, spec }
    } else {
        let conformed = checker.conform(root, &schema::of_kind(kind), "")?;
        typed(conformed, &root.span, checker)?
    };
    let Envelope { api_version, mut metadata, spec } = envelope;

    let checked = match kind {
        Kind::Agent => checked(spec, AgentSpec::check, |spec| Spec::Agent(Box::new(spec))),
        Kind::McpServer => checked(spec, McpServerSpec::check, |spec| Spec::McpServer(Box::new(spec))),
        Kind::Toolset => checked(spec, ToolsetSpec::check, |spec| Spec::Toolset(Box::new(spec))),
        Kind::Environment => checked(spec, EnvironmentSpec::check, Spec::Environment),
        Kind::Skill => checked(spec, SkillSpec::check, Spec::Skill),
        Kind::Workflow => checked(spec, WorkflowSpec::check, |spec| Spec::Workflow(Box::new(spec))),
        Kind::Schedule => checked(spec, ScheduleSpec::check, |spec| Spec::Schedule(Box::new(spec))),
        Kind::Datastore => checked(spec, DatastoreSpec::check, Spec::Datastore),
        Kind::Trigger => checked(spec, TriggerSpec::check, |spec| Spec::Trigger(Box::new(spec))),
        Kind::Organization => checked(spec, OrganizationSpec::check, Spec::Organization),
        Kind::AgentChannel => checked(spec, ChannelSpec::check, |spec| Spec::AgentChannel(Box::new(spec))),
    };
    let place = span_of(&checker.spans, "/spec");
    let (spec_faults, spec) = checked.map_err(|error| checker.findings.push(unreadable(&place, &error))).ok()?;
    let mut faults: Vec<_> = spec_faults
        .into_iter()
        .map(|fault| ValidationError::new(format!("/spec{}", fault.at), fault.message))
        .collect();

    if api_version.is_some_and(|version| version != API_VERSION) {
        faults.push(ValidationError::new(
            "/api_version",
            format!("unknown apiVersion; use `{API_VERSION}`, or leave it out"),
        ));
    }
    let (at, slug) = match metadata.slug.as_str() {
        "" => ("/metadata/name", slugify(&metadata.name)),
        given => ("/metadata/slug", given.to_owned()),
    };
    if metadata.name.is_empty() && slug.is_empty() {
        faults.push(ValidationError::new(at, "`metadata` needs `name`"));
    } else if slug.is_empty() || slug != slugify(&slug) || slug.starts_with('-') || slug.len() > MAX_SLUG_LENGTH {
        let rule = format!("1 to {MAX_SLUG_LENGTH} of a-z, 0-9 and `-`, with no `-` first");
        faults.push(ValidationError::new(at, format!("this gives no usable slug; set `metadata.slug` to {rule}")));
    }
    if metadata.name.is_empty() {
        metadata.name = slug.clone();
    }
    metadata.slug = slug;
    metadata.id = None;
    metadata.version = None;
    if kind == Kind::Skill {
        // `abide get` adds it.
        metadata.annotations.remove("digest");
    }
    metadata.org.take_if(|org| org.is_empty());

    faults.retain(|fault| {
        !checker.dropped.iter().any(|dropped| dropped.starts_with(&fault.at) || fault.at.starts_with(dropped))
    });
    checker.findings.extend(faults.into_iter().map(|fault| (span_of(&checker.spans, &fault.at), fault.message)));
    Some(Document { metadata, spec })
}

fn kind_of(root: &Node) -> Result<Kind, Finding> {
    let missing = "a document needs a `kind`, such as `kind: Agent` or `kind: McpServer`";
    match (root.entry("kind"), &root.shape) {
        (Some(entry), _) => match &entry.value.shape {
            Shape::Scalar { text, .. } if !entry.value.is_null() => {
                text.parse().map_err(|why| (entry.value.span.clone(), why))
            }
            _ => Err((entry.key_span.clone(), missing.into())),
        },
        (None, Shape::Map(entries))
            if let Some(misspelt) = entries.iter().find(|e| nearest(&e.key, ["kind"]).is_some()) =>
        {
            Err((misspelt.key_span.clone(), format!("unknown field `{}`; did you mean `kind`?", misspelt.key)))
        }
        (None, Shape::List(_)) => {
            Err((root.span.clone(), "this is a list; put `---` between documents instead".into()))
        }
        (None, _) => Err((root.span.clone(), missing.into())),
    }
}

fn checked<T: DeserializeOwned>(
    spec: Value,
    check: fn(&T) -> Vec<ValidationError>,
    wrap: fn(T) -> Spec,
) -> serde_json::Result<(Vec<ValidationError>, Spec)> {
    let spec = serde_json::from_value(spec)?;
    Ok((check(&spec), wrap(spec)))
}

fn typed<T: DeserializeOwned>(conformed: Value, place: &Span, checker: &mut SchemaChecker) -> Option<T> {
    serde_json::from_value(conformed).map_err(|error| checker.findings.push(unreadable(place, &error))).ok()
}

/// A type can ask for more than its schema says, such as text that is a digest. Serde knows no position for that.
fn unreadable(place: &Span, error: &serde_json::Error) -> Finding {
    (
        place.clone(),
        format!("a value in here cannot be read: {}", abide_proto::wording::excerpt(&error.to_string(), 500)),
    )
}

fn span_of(spans: &BTreeMap<String, Span>, mut pointer: &str) -> Span {
    while !spans.contains_key(pointer)
        && let Some((parent, _)) = pointer.rsplit_once('/')
    {
        pointer = parent;
    }
    spans.get(pointer).cloned().unwrap_or_default()
}
