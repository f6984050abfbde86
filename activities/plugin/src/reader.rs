//! Reads a package into its members.

use abide_documents::{
    Document, FrontMatter, FrontMatterSyntax, Kind, MAX_DESCRIPTION_CHARS, MAX_FILE_BYTES, MAX_SLUG_LENGTH, Metadata,
    Spec,
    plugin::{Member, Options, ParsedPlugin, Warning, WarningKind},
};
use abide_proto::{id::Digest, names::slug_of_name};

use crate::{Package, RefusalReasons, instructions, manifest::Manifest};

/// This limits the instructions of all members together, since every run freezes them.
const MAX_TEXT_BYTES: usize = 32 << 20;

/// These fields of front matter change how another host runs a skill or a sub-agent.
const IGNORED_FIELDS: [&str; 6] = ["context", "agent", "hooks", "maxTurns", "permissionMode", "mcpServers"];

/// Collects members, warnings and reasons for refusal. Each kind of component adds its methods in a module of its own.
pub(crate) struct PackageReader<'a> {
    pub package: &'a Package,
    pub manifest: Manifest,
    pub name: String,
    prefix: bool,
    pub members: Vec<Member>,
    pub refusal_reasons: RefusalReasons,
    warnings: Vec<Warning>,
    text_bytes: usize,
}

/// A skill's, a command's or a sub-agent's file.
pub(crate) struct MarkdownFile {
    pub front: FrontMatter,
    pub description: String,
    pub instructions: String,
}

pub fn read(package: &Package, options: &Options) -> Result<ParsedPlugin, RefusalReasons> {
    let manifest = Manifest::find(package, options.entry.as_ref()).map_err(|why| vec![why])?;
    let name = options.name.clone().or(manifest.text("name")).and_then(|name| slug(&name));
    let nameless =
        format!("{}: the plugin needs a `name` with letters from a to z; give it one, or use `--name`", manifest.path);
    let refusal_reasons = if name.is_none() { vec![nameless] } else { Vec::new() };
    let warnings = package.warnings.clone();
    let mut reader = PackageReader {
        package,
        manifest,
        name: name.unwrap_or_default(),
        prefix: options.prefix,
        members: Vec::new(),
        refusal_reasons,
        warnings,
        text_bytes: 0,
    };
    if reader.manifest.is_marketplace_entry() {
        reader.warn(
            WarningKind::ManifestFromMarketplace,
            reader.manifest.path,
            "the package has no manifest, so the marketplace's entry stands in",
        );
    }
    let listed = options.entry.as_ref().and_then(|entry| slug(entry["name"].as_str()?));
    if let Some(listed) = listed.filter(|listed| *listed != reader.name && options.name.is_none()) {
        let message = format!(
            "the marketplace calls it `{listed}`, and its manifest `{}`, which counts; `--name` gives it another",
            reader.name
        );
        reader.warn(WarningKind::MemberRenamed, reader.manifest.path, message);
    }
    reader.warn_of_ignored_components();
    reader.skills();
    reader.servers();
    reader.server_overlays();
    reader.agent();
    reader.workflows();
    reader.finish()
}

/// Makes a slug of a name. One that is too long is cut, and ends in a hash of the whole.
pub(crate) fn slug(name: &str) -> Option<String> {
    let slug = Some(slug_of_name(name)).filter(|slug| !slug.is_empty())?;
    let mark =
        |slug: &str| format!("{}-{}", &slug[..MAX_SLUG_LENGTH - 7], &Digest::of_bytes(slug.as_bytes()).as_str()[..6]);
    Some(if slug.len() > MAX_SLUG_LENGTH { mark(&slug) } else { slug })
}

impl PackageReader<'_> {
    pub fn warn(&mut self, kind: WarningKind, path: &str, message: impl Into<String>) {
        self.warnings.push(kind.at(path, message));
    }

    /// Returns the slug of a member with this name, or `None` if the name has no letter that a slug can have.
    pub fn slug(&self, name: &str) -> Option<String> {
        slug(name).and_then(|own| if self.prefix { slug(&format!("{}-{own}", self.name)) } else { Some(own) })
    }

    pub fn slugs(&self, kind: Kind) -> Vec<String> {
        self.members
            .iter()
            .filter(|member| member.document.kind() == kind)
            .map(|member| member.document.metadata.slug.clone())
            .collect()
    }

    pub fn add(&mut self, path: &str, slug: String, spec: Spec) {
        let metadata = Metadata { name: slug.clone(), slug, ..Default::default() };
        self.members.push(Member { path: path.into(), document: Document { metadata, spec } });
    }

    /// Warns and returns `None` if the file is not text.
    pub fn read_markdown(&mut self, path: &str) -> Option<MarkdownFile> {
        if self.text_bytes > MAX_TEXT_BYTES {
            return None;
        }
        let front = self
            .package
            .file(path, MAX_FILE_BYTES)
            .ok_or("it has over 4 MiB".into())
            .and_then(|bytes| FrontMatter::read(&bytes));
        let front = front.inspect_err(|why| self.warn(WarningKind::MemberLeftOut, path, why)).ok()?;
        self.text_bytes += front.body.len();
        if front.form == FrontMatterSyntax::Loose {
            self.warn(
                WarningKind::FrontMatterInvalid,
                path,
                "its front matter is not valid YAML, so it was read a line at a time",
            );
        }
        let first_line =
            front.body.lines().map(|line| line.trim_matches(['#', ' ', '\t', '>'])).find(|line| !line.is_empty());
        let description = match front.fields.get("description") {
            Some(given) if given.chars().count() <= MAX_DESCRIPTION_CHARS => given.clone(),
            Some(long) => {
                self.warn(WarningKind::DescriptionGuessed, path, "its description is cut to 2,000 characters");
                long.chars().take(MAX_DESCRIPTION_CHARS).collect()
            }
            None => {
                self.warn(
                    WarningKind::DescriptionGuessed,
                    path,
                    "it has no `description` in front matter, so its first line is taken",
                );
                first_line.unwrap_or(path).chars().take(200).collect()
            }
        };
        let ignored: Vec<_> = IGNORED_FIELDS
            .into_iter()
            .filter(|key| front.fields.contains_key(*key) || front.nested.contains(*key))
            .collect();
        if !ignored.is_empty() {
            self.warn(WarningKind::SettingIgnored, path, format!("abide does not use `{}`", ignored.join("`, `")));
        }
        let takes_arguments = front.fields.contains_key("argument-hint") || path.starts_with("commands/");
        let instructions = instructions::instructions(&front.body, &self.package.digest, takes_arguments);
        Some(MarkdownFile { front, description, instructions })
    }

    fn finish(mut self) -> Result<ParsedPlugin, RefusalReasons> {
        if self.text_bytes > MAX_TEXT_BYTES {
            self.refusal_reasons
                .push("the skills, commands and agents of a plugin may have 32 MiB of text together".into());
        }
        let is_bare = |member: &Member| {
            matches!(&member.document.spec, Spec::Agent(agent) if agent.sub_agents.is_empty())
                && member.path == self.manifest.path
        };
        if self.members.iter().all(is_bare) {
            self.warn(
                WarningKind::MemberLeftOut,
                self.manifest.path,
                "it has no skill, server or sub-agent that abide can use",
            );
        }
        let version = self.manifest.text("version");
        let tag = version.clone().filter(|tag| tag.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)));
        if version != tag {
            self.warn(
                WarningKind::VersionNotTaggable,
                self.manifest.path,
                "its version has more than letters, digits and `._-`, so only its digest names it",
            );
        }
        self.members.iter_mut().for_each(|member| member.document.metadata.tags.extend(tag.clone()));
        let description = self.manifest.text("description").unwrap_or_default();
        let digest = self.package.digest.clone();
        match self.refusal_reasons.is_empty() {
            true => Ok(ParsedPlugin {
                name: self.name,
                version,
                description,
                digest,
                prefixed: self.prefix,
                members: self.members,
                warnings: self.warnings,
            }),
            false => Err(self.refusal_reasons),
        }
    }
}
