//! A run's workspace, attachments and skills: from its caller, its session and its agent, in this order.

use std::{collections::BTreeMap, path::Path};

use abide_api::{NamedFile, StartRunRequest, workspace_entry};
use abide_documents::{
    AgentSpec, EntrySpec, GitSource, Kind, Reference, SkillSpec, Spec,
    builtin::Builtin,
    default_skills,
    run_inputs::{EntrySource, RunInputs, WorkspaceEntry},
};
use abide_proto::{
    id::Digest,
    names::slugify,
    workspace::{Artifact, MAX_ATTACHMENT_BYTES, is_file_name, is_secret},
};
use abide_rules::plan::{Pinned, RunSpec};
use tonic::Status;

use super::{Api, Result};

const MAX_ATTACHMENTS: usize = 100;
/// Of a digest that names a skill's version.
const SHORTEST_DIGEST: usize = 8;

impl Api {
    /// `inherited` is what the session has, or the run that is forked.
    pub(super) async fn setting(&self, request: &StartRunRequest, inherited: RunInputs) -> Result<RunInputs> {
        let given = request.workspace.iter().map(|entry| self.entry(entry)).collect::<Result<Vec<_>, _>>()?;
        let is_named = |(index, entry): (usize, &WorkspaceEntry)| {
            is_file_name(&entry.name) && given[..index].iter().all(|other| other.name != entry.name)
        };
        if !matches!(&given[..], [WorkspaceEntry { name, .. }] if name.is_empty())
            && !given.iter().enumerate().all(is_named)
        {
            return Err(Status::invalid_argument(
                "give each part of the workspace a name of its own, as in `--workspace api=../api`",
            )
            .into());
        }
        let mut setting = RunInputs { reads_only: request.plan, ..inherited };
        if !given.is_empty() {
            if setting.entries.as_ref().is_some_and(|own| *own != given) {
                return Err(Status::failed_precondition("this conversation has another workspace, and keeps it; leave `--workspace` out, or begin a new session").into());
            }
            (setting.entries, setting.machine) = (Some(given), self.grounds.machine.clone());
        }
        for skill in &request.skills {
            let (name, version) =
                skill.split_once('@').map_or((&**skill, None), |(name, version)| (name, Some(version.into())));
            setting.skills.retain(|known| known.slug != slugify(name));
            setting.skills.push(Reference { slug: slugify(name), kind: None, org: None, version });
        }
        setting.attachments.extend(attachments(&request.attachments)?);
        self.store.put_blobs(request.attachments.iter().map(|file| file.content.clone()).collect()).await?;
        Ok(setting)
    }

    /// Adds what the agent's own document says.
    pub(super) async fn furnish(&self, org: &str, pin: &mut RunSpec, mut setting: RunInputs) -> Result<()> {
        if setting.entries.is_none() {
            let own = self.own_entries(&pin.agent)?;
            setting.entries = own.or((!setting.attachments.is_empty()).then(Vec::new));
            setting.machine.clone_from(&self.grounds.machine);
        }
        pin.setting = setting;
        let mut skills = BTreeMap::new();
        if pin.setting.entries.is_some() && pin.builtins().contains(&Builtin::LoadSkill) {
            skills.extend(default_skills().clone().into_iter().map(|(slug, skill)| (slug, Some(skill))));
        }
        skills.extend(self.skills(org, pin.agent.spec.skill_refs.iter().chain(&pin.setting.skills).collect()).await?);
        pin.skills = skills;
        pin.sub_agent_skills =
            self.skills(org, pin.agent.spec.sub_agents.iter().flat_map(|helper| &helper.skill_refs).collect()).await?;
        Ok(())
    }

    async fn skills(&self, org: &str, references: Vec<&Reference>) -> Result<BTreeMap<String, Option<SkillSpec>>> {
        let mut skills = BTreeMap::new();
        for reference in references {
            let slug = slugify(&reference.slug);
            let default = || default_skills().get(&slug).filter(|_| reference.version().is_none()).cloned();
            let skill = self.skill(org, reference).await?.or_else(default);
            skills.insert(slug, skill);
        }
        Ok(skills)
    }

    /// None for an agent that has no workspace of its own.
    pub(super) fn own_entries(&self, agent: &Pinned<AgentSpec>) -> Result<Option<Vec<WorkspaceEntry>>, Status> {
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
                None => self.folder(&agent.origin.join(path.unwrap_or_default()))?,
            };
            Ok(WorkspaceEntry { name, origin })
        };
        whole.into_iter().chain(workspace.entries.clone()).map(entry).collect::<Result<_, _>>().map(Some)
    }

    fn entry(
        &self,
        abide_api::WorkspaceEntry { name, origin, branch }: &abide_api::WorkspaceEntry,
    ) -> Result<WorkspaceEntry, Status> {
        let origin = match origin {
            Some(workspace_entry::Origin::Folder(folder)) if folder.starts_with('/') => {
                self.folder(Path::new(folder))?
            }
            Some(workspace_entry::Origin::GitUrl(url)) => {
                let source = GitSource { url: url.clone(), branch: branch.clone(), ..Default::default() };
                source.fault().map_or(Ok(EntrySource::Git(source)), |(_, why)| {
                    Err(Status::invalid_argument(format!("--workspace: {why}")))
                })?
            }
            _ => {
                return Err(Status::invalid_argument(
                    "a workspace needs an absolute folder, or the address of a repository",
                ));
            }
        };
        Ok(WorkspaceEntry { name: name.clone(), origin })
    }

    pub(super) fn folder(&self, given: &Path) -> Result<EntrySource, Status> {
        if !self.allow_commands {
            return Err(Status::failed_precondition(
                "a worker in cloud mode works in no folder of its own; give a repository that it can clone over HTTP, or attach the files",
            ));
        }
        let folder = given.canonicalize().ok().filter(|folder| folder.is_dir() && folder.to_str().is_some());
        let missing = || {
            format!("the workspace {} is no folder on the worker's machine, or its path is not UTF-8", given.display())
        };
        let folder = folder.ok_or_else(|| Status::invalid_argument(missing()))?;
        self.grounds.objection(&folder).map_or(Ok(EntrySource::Folder(folder)), |why| {
            Err(Status::invalid_argument(format!("the workspace {why}")))
        })
    }

    /// The newest version that has the tag or the digest.
    async fn skill(&self, org: &str, reference: &Reference) -> Result<Option<SkillSpec>> {
        let found =
            self.store.find_resource(org, Kind::Skill, &reference.slug).await?.filter(|_| reference.is_within(org));
        let Some(resource) = found else { return Ok(None) };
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

/// A fork never rewinds the user's own folder. It works on a copy, which lacks the attachments as it lacks all that is ignored.
pub(super) fn forked(mut setting: RunInputs) -> RunInputs {
    if setting.folders().next().is_none() {
        setting.attachments.clear();
    }
    for entry in setting.entries.iter_mut().flatten().filter(|entry| matches!(entry.origin, EntrySource::Folder(_))) {
        entry.origin = EntrySource::Copy;
    }
    setting
}

fn attachments(files: &[NamedFile]) -> Result<Vec<Artifact>, Status> {
    if files.len() > MAX_ATTACHMENTS
        || files.iter().map(|file| file.content.len()).sum::<usize>() > MAX_ATTACHMENT_BYTES
    {
        return Err(Status::invalid_argument(
            "a run takes at most 100 attachments, and 64 MiB; put more into a folder, and use `--workspace`",
        ));
    }
    let attachment = |(index, NamedFile { path: name, content, .. }): (usize, &NamedFile)| {
        let why = match () {
            () if !is_file_name(name) => "its name cannot be used; rename it",
            () if is_secret(name) => "it is a secret file, which is never stored; declare its values in `env`",
            () if files[..index].iter().any(|earlier| earlier.path == *name) => "another has the same name; rename one",
            () => {
                return Ok(Artifact {
                    name: name.clone(),
                    sha256: Digest::of_bytes(content),
                    size: content.len() as u64,
                });
            }
        };
        Err(Status::invalid_argument(format!("`{name}` cannot be attached, since {why}")))
    };
    files.iter().enumerate().map(attachment).collect()
}
