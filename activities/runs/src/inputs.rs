//! Resolves a run's workspace, attachments and skills. The caller's win over the session's, and those over the agent's.

use std::{collections::BTreeMap, path::Path};

use abide_documents::{
    AgentSpec, EntrySpec, GitSource, Kind, Reference, SkillSpec, Spec,
    builtin::Builtin,
    default_skills,
    run_inputs::{EntrySource, RunInputs, WorkspaceEntry},
};
use abide_proto::{
    id::Digest,
    message::Part,
    names::slugify,
    workspace::{Artifact, MAX_ATTACHMENT_BYTES, is_file_name, is_secret},
};
use abide_rules::plan::{Frozen, RunSpec};

use crate::{Error, Result, Runs};

const MAX_ATTACHMENTS: usize = 100;
/// A prefix of a digest needs this many characters to name a skill's version.
const SHORTEST_DIGEST: usize = 8;

/// What a person asks a run to work with. None of it has been checked.
pub struct RequestedInputs {
    pub workspace: Vec<RequestedEntry>,
    pub attachments: Vec<Attachment>,
    /// Each is `NAME` or `NAME@VERSION`.
    pub skills: Vec<String>,
    /// In plan mode nothing may be changed.
    pub plan_mode: bool,
}

/// One part of a requested workspace.
pub struct RequestedEntry {
    pub name: String,
    pub source: Option<RequestedSource>,
}

pub enum RequestedSource {
    Folder(String),
    Git { url: String, branch: Option<String> },
}

pub struct Attachment {
    pub name: String,
    pub content: Vec<u8>,
}

impl Attachment {
    /// Returns what the run's message holds of an image or a PDF. Any other file is only in the workspace.
    pub(crate) fn to_part(&self) -> Option<Part> {
        let name = &self.name;
        let notice =
            |why| Part::Text(format!("[`{name}` is in the workspace, and cannot be shown here, since {why}.]"));
        Some(Part::attachment(name, &self.content)?.unwrap_or_else(notice))
    }
}

impl Runs {
    /// Checks the request, stores its attachments, and adds it to what the session or the forked run has.
    pub(crate) async fn resolve_inputs(&self, request: &RequestedInputs, inherited: RunInputs) -> Result<RunInputs> {
        let given = request.workspace.iter().map(|entry| self.check_entry(entry)).collect::<Result<Vec<_>>>()?;
        let is_named = |(index, entry): (usize, &WorkspaceEntry)| {
            is_file_name(&entry.name) && given[..index].iter().all(|other| other.name != entry.name)
        };
        if !matches!(&given[..], [WorkspaceEntry { name, .. }] if name.is_empty())
            && !given.iter().enumerate().all(is_named)
        {
            return Err(Error::invalid(
                "give each part of the workspace a name of its own, as in `--workspace api=../api`",
            ));
        }
        let mut inputs = RunInputs { reads_only: request.plan_mode, ..inherited };
        if !given.is_empty() {
            if inputs.entries.as_ref().is_some_and(|own| *own != given) {
                return Err(Error::refused(
                    "this conversation has another workspace, and keeps it; leave `--workspace` out, or begin a new session",
                ));
            }
            inputs.entries = Some(given);
            inputs.machine.clone_from(&self.workspace_root.machine);
        }
        for skill in &request.skills {
            let (name, version) =
                skill.split_once('@').map_or((&**skill, None), |(name, version)| (name, Some(version.into())));
            inputs.skills.retain(|known| known.slug != slugify(name));
            inputs.skills.push(Reference { slug: slugify(name), kind: None, org: None, version });
        }
        inputs.attachments.extend(check_attachments(&request.attachments)?);
        self.store.put_blobs(request.attachments.iter().map(|file| file.content.clone()).collect()).await?;
        Ok(inputs)
    }

    /// Adds what the agent's own document says.
    pub(crate) async fn complete_inputs(&self, org: &str, run_spec: &mut RunSpec, mut inputs: RunInputs) -> Result<()> {
        if inputs.entries.is_none() {
            let own = self.entries_of_document(&run_spec.agent)?;
            inputs.entries = own.or((!inputs.attachments.is_empty()).then(Vec::new));
            inputs.machine.clone_from(&self.workspace_root.machine);
        }
        run_spec.inputs = inputs;
        let mut skills = BTreeMap::new();
        if run_spec.inputs.entries.is_some() && run_spec.builtins().contains(&Builtin::LoadSkill) {
            skills.extend(default_skills().clone().into_iter().map(|(slug, skill)| (slug, Some(skill))));
        }
        skills.extend(
            self.freeze_skills(org, run_spec.agent.spec.skill_refs.iter().chain(&run_spec.inputs.skills).collect())
                .await?,
        );
        run_spec.skills = skills;
        run_spec.sub_agent_skills = self
            .freeze_skills(
                org,
                run_spec.agent.spec.sub_agents.iter().flat_map(|sub_agent| &sub_agent.skill_refs).collect(),
            )
            .await?;
        Ok(())
    }

    async fn freeze_skills(
        &self,
        org: &str,
        references: Vec<&Reference>,
    ) -> Result<BTreeMap<String, Option<SkillSpec>>> {
        let mut skills = BTreeMap::new();
        for reference in references {
            let slug = slugify(&reference.slug);
            let mut skill = self.find_skill(org, reference).await?;
            if skill.is_none() && reference.version().is_none() {
                skill = default_skills().get(&slug).cloned();
            }
            skills.insert(slug, skill);
        }
        Ok(skills)
    }

    /// Returns None for an agent that has no workspace of its own.
    pub(crate) fn entries_of_document(&self, agent: &Frozen<AgentSpec>) -> Result<Option<Vec<WorkspaceEntry>>> {
        let Some(workspace) = &agent.spec.workspace else {
            let needs_one = agent.spec.builtin_tools.iter().flatten().any(|tool| tool.needs_workspace());
            return Ok((needs_one || agent.spec.outside_harness().is_some()).then(Vec::new));
        };
        let whole = workspace.git.clone().map(|git| EntrySpec { name: String::new(), git: Some(git), path: None });
        let entry = |EntrySpec { name, git, path }| {
            let origin = match git {
                Some(git) if git.url.starts_with('.') => {
                    EntrySource::Git(GitSource { url: agent.origin.join(&git.url).display().to_string(), ..git })
                }
                Some(git) => EntrySource::Git(git),
                None => self.check_folder(&agent.origin.join(path.unwrap_or_default()))?,
            };
            Ok(WorkspaceEntry { name, origin })
        };
        whole.into_iter().chain(workspace.entries.clone()).map(entry).collect::<Result<_, _>>().map(Some)
    }

    fn check_entry(&self, RequestedEntry { name, source }: &RequestedEntry) -> Result<WorkspaceEntry> {
        let origin = match source {
            Some(RequestedSource::Folder(folder)) if folder.starts_with('/') => self.check_folder(Path::new(folder))?,
            Some(RequestedSource::Git { url, branch }) => {
                let source = GitSource { url: url.clone(), branch: branch.clone(), ..Default::default() };
                if let Some((_, why)) = source.fault() {
                    return Err(Error::invalid(format!("--workspace: {why}")));
                }
                EntrySource::Git(source)
            }
            _ => {
                return Err(Error::invalid("a workspace needs an absolute folder, or the address of a repository"));
            }
        };
        Ok(WorkspaceEntry { name: name.clone(), origin })
    }

    pub(crate) fn check_folder(&self, given: &Path) -> Result<EntrySource> {
        if !self.allows_local_access {
            return Err(Error::refused(
                "a worker in cloud mode works in no folder of its own; give a repository that it can clone over HTTP, or attach the files",
            ));
        }
        let folder = given.canonicalize().ok().filter(|folder| folder.is_dir() && folder.to_str().is_some());
        let missing = || {
            format!("the workspace {} is no folder on the worker's machine, or its path is not UTF-8", given.display())
        };
        let folder = folder.ok_or_else(|| Error::invalid(missing()))?;
        if let Some(why) = self.workspace_root.reason_to_refuse(&folder) {
            return Err(Error::invalid(format!("the workspace {why}")));
        }
        Ok(EntrySource::Folder(folder))
    }

    /// Returns the newest version that has the tag or the digest.
    async fn find_skill(&self, org: &str, reference: &Reference) -> Result<Option<SkillSpec>> {
        if !reference.is_within(org) {
            return Ok(None);
        }
        let Some(resource) = self.store.find_resource(org, Kind::Skill, &reference.slug).await? else {
            return Ok(None);
        };
        let versions = match reference.version() {
            Some(_) => self.store.versions(&resource).await?,
            None => vec![resource.document],
        };
        Ok(versions.into_iter().find_map(|document| {
            let Spec::Skill(skill) = document.spec else { return None };
            let fits = |wanted: &str| {
                document.metadata.tags.iter().any(|tag| tag == wanted)
                    || (wanted.len() >= SHORTEST_DIGEST && skill.digest().as_str().starts_with(wanted))
            };
            reference.version().is_none_or(fits).then_some(skill)
        }))
    }
}

/// Its errors speak only of the files, so anybody may be shown them.
pub fn check_attachments(files: &[Attachment]) -> Result<Vec<Artifact>> {
    if files.len() > MAX_ATTACHMENTS
        || files.iter().map(|file| file.content.len()).sum::<usize>() > MAX_ATTACHMENT_BYTES
    {
        return Err(Error::invalid(
            "a run takes at most 100 attachments, and 64 MiB; put more into a folder, and use `--workspace`",
        ));
    }
    let mut artifacts: Vec<Artifact> = Vec::new();
    for Attachment { name, content } in files {
        let why = if !is_file_name(name) {
            "its name cannot be used; rename it"
        } else if is_secret(name) {
            "it is a secret file, which is never stored; declare its values in `env`"
        } else if artifacts.iter().any(|earlier| earlier.name == *name) {
            "another has the same name; rename one"
        } else {
            artifacts.push(Artifact {
                name: name.clone(),
                sha256: Digest::of_bytes(content),
                size: content.len() as u64,
            });
            continue;
        };
        return Err(Error::invalid(format!("`{name}` cannot be attached, since {why}")));
    }
    Ok(artifacts)
}
