//! Skills, and the commands that become skills.

use abide_documents::{Kind, MAX_DESCRIPTION_CHARS, SKILL_FILE, SkillPackage, SkillSpec, Spec, plugin::WarningKind};

use crate::{
    reader::{MarkdownFile, PackageReader, slug},
    split, strip_folder,
};

impl<'a> PackageReader<'a> {
    pub fn skills(&mut self) {
        let mut files = self.component("skills");
        if self.package.has(SKILL_FILE) && !files.contains(&SKILL_FILE) {
            files.push(SKILL_FILE);
        }
        let is_stray = |path: &&&str| {
            split(path).0 == "skills"
                && path.ends_with(".md")
                && !["readme.md", "skill.md"].contains(&&*split(path).1.to_lowercase())
        };
        // A file without front matter is a text that skills share.
        for path in files
            .iter()
            .filter(is_stray)
            .filter(|path| self.package.file(path, 1 << 20).is_some_and(|text| text.starts_with(b"---")))
        {
            self.warn(
                WarningKind::ComponentIgnored,
                path,
                "a skill is a folder with a SKILL.md, so this is only a file",
            );
        }
        for path in files.into_iter().filter(|path| split(path).1.eq_ignore_ascii_case(SKILL_FILE)) {
            let folder = split(path).0;
            let Some(markdown) = self.read_markdown(path) else { continue };
            let own = if folder.is_empty() { self.name.clone() } else { split(folder).1.to_owned() };
            let name =
                markdown.front.fields.get("name").filter(|name| slug(name).is_some()).cloned().unwrap_or(own.clone());
            if name != own && !folder.is_empty() || slug(&name).as_ref() != Some(&name) {
                let called = self.slug(&name).unwrap_or_default();
                self.warn(
                    WarningKind::MemberRenamed,
                    path,
                    format!("its name and its folder's differ, or are no slug; the skill is `{called}`"),
                );
            }
            self.add_skill(path, [name, own, strip_folder("skills", folder).unwrap_or(folder).into()], markdown);
        }
        for path in self.markdown_paths("commands") {
            let Some(markdown) = self.read_markdown(path) else { continue };
            let name = strip_folder("commands", path).unwrap_or(split(path).1).rsplit_once('.').unwrap_or_default().0;
            self.add_skill(path, [name.into(), format!("{name}-command"), path.into()], markdown);
        }
    }

    /// The Markdown files of a component.
    pub fn markdown_paths(&mut self, key: &str) -> Vec<&'a str> {
        let is_markdown = |path: &&str| {
            let name = split(path).1.to_lowercase();
            [".md", ".mdc", ".markdown"].iter().any(|end| name.ends_with(end))
                && name != "readme.md"
                && !name.starts_with(['_', '.'])
        };
        let (markdown_paths, others): (Vec<_>, Vec<_>) = self.component(key).into_iter().partition(is_markdown);
        others.iter().for_each(|path| {
            self.warn(WarningKind::ComponentIgnored, path, format!("this is among the {key}, and is not one"))
        });
        markdown_paths
    }

    /// Adds the skill under the first of the names that is free.
    fn add_skill(&mut self, path: &str, names: [String; 3], markdown: MarkdownFile) {
        let taken = self.slugs(Kind::Skill);
        let mut slugs = names.iter().filter_map(|name| self.slug(name)).enumerate();
        let Some((choice, slug)) = slugs.find(|(_, slug)| !taken.contains(slug)) else {
            return self.warn(
                WarningKind::MemberLeftOut,
                path,
                "it has no name of its own that gives a slug; rename it",
            );
        };
        if choice > 0 {
            self.warn(
                WarningKind::MemberRenamed,
                path,
                format!("another skill is called `{}` too, so this one is `{slug}`", names[0]),
            );
        }
        let is_by_request = markdown.front.fields.get("disable-model-invocation").is_some_and(|flag| flag == "true");
        let description = format!(
            "{}{}",
            if is_by_request { "Only if the user asks for it by name: " } else { "" },
            markdown.description
        );
        let spec = SkillSpec {
            description: description.chars().take(MAX_DESCRIPTION_CHARS).collect(),
            instructions: markdown.instructions.replace("${CLAUDE_SKILL_DIR}", &format!("$SKILLS/{slug}")),
            files: Default::default(),
            package: Some(SkillPackage { digest: self.package.digest.to_string(), folder: split(path).0.into() }),
        };
        self.add(path, slug, Spec::Skill(spec));
    }
}
