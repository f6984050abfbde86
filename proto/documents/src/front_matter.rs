//! Reads the front matter of a Markdown file. If that is not valid YAML, which is common, it is read line by line.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    tree,
    tree::{Node, Shape},
};

#[derive(Debug, PartialEq)]
pub struct FrontMatter {
    /// The fields that hold text. A list becomes its items with commas between them, or `[]`.
    pub fields: BTreeMap<String, String>,
    /// The keys of the fields that hold a map.
    pub nested: BTreeSet<String>,
    pub body: String,
    pub form: FrontMatterSyntax,
}

/// How the front matter was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrontMatterSyntax {
    Absent,
    Yaml,
    /// It is not valid YAML, and was read line by line.
    Loose,
}

impl FrontMatter {
    /// This fails only if the bytes are not text.
    pub fn read(bytes: &[u8]) -> Result<Self, String> {
        let text = tree::decode(bytes).map_err(|(_, (_, why))| why)?.replace("\r\n", "\n");
        let is_fence = |line: &str| line.trim_end() == "---";
        let Some((_, rest)) = text.trim_start().split_once('\n').filter(|(first, _)| is_fence(first)) else {
            return Ok(Self {
                fields: BTreeMap::new(),
                nested: BTreeSet::new(),
                body: text.trim().into(),
                form: FrontMatterSyntax::Absent,
            });
        };
        let length = rest.split_inclusive('\n').take_while(|line| !is_fence(line)).map(str::len).sum();
        let head = &rest[..length];
        let body = rest[length..].split_once('\n').map_or("", |(_, body)| body);

        let mut findings = Vec::new();
        let mut nested = BTreeSet::new();
        let (fields, form) = match tree::parse(head, &mut findings).first().map(|root| &root.shape) {
            Some(Shape::Map(entries)) if findings.is_empty() => {
                nested.extend(
                    entries
                        .iter()
                        .filter(|entry| matches!(entry.value.shape, Shape::Map(_)))
                        .map(|entry| entry.key.clone()),
                );
                (
                    entries.iter().filter_map(|entry| Some((entry.key.clone(), plain(&entry.value)?))).collect(),
                    FrontMatterSyntax::Yaml,
                )
            }
            _ => (by_line(head), FrontMatterSyntax::Loose),
        };
        let fields = fields.into_iter().map(|(key, value)| (key, value.trim().to_owned()));
        Ok(Self {
            fields: fields.filter(|(_, value)| !value.is_empty()).collect(),
            nested,
            body: body.trim().into(),
            form,
        })
    }
}

fn plain(node: &Node) -> Option<String> {
    match &node.shape {
        Shape::Scalar { text, .. } if !node.is_null() => Some(text.clone()),
        Shape::List(items) if items.is_empty() => Some("[]".into()),
        Shape::List(items) => Some(items.iter().filter_map(|item| plain(item)).collect::<Vec<_>>().join(", ")),
        _ => None,
    }
}

fn by_line(head: &str) -> Vec<(String, String)> {
    let mut fields = Vec::<(String, String)>::new();
    for line in head.lines() {
        match (line.split_once(':').filter(|(key, _)| !key.contains([' ', '\t'])), fields.last_mut()) {
            (Some((key, value)), _) => {
                fields.push((key.into(), value.trim().trim_start_matches(['>', '|', '-']).into()))
            }
            (None, Some((_, value))) => *value += &format!(" {}", line.trim()),
            (None, None) => {}
        }
    }
    fields.into_iter().map(|(key, value)| (key, value.trim().trim_matches(['"', '\'']).into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIECES: [&str; 20] = [
        "---", "\n", "\r\n", "name", ": ", ":", "- ", "[", "]", "{", "'", "\"", "|", ">", "&a", "*a", " ", "\t", "é",
        "#",
    ];

    fn text(rng: &mut fastrand::Rng) -> String {
        (0..rng.usize(..30)).map(|_| PIECES[rng.usize(..PIECES.len())]).collect()
    }

    #[test]
    fn any_head_is_read_and_leaves_the_body_and_a_first_name_alone() {
        for seed in 0..3000 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let (noise, body) = (text(rng).replace("---", "").replace("name", "other"), text(rng).replace('\r', ""));
            let read = FrontMatter::read(format!("---\nname: pdf\nx: {noise}\n---\n{body}").as_bytes()).unwrap();
            assert_eq!((read.fields["name"].as_str(), read.body.as_str()), ("pdf", body.trim()), "seed {seed}");
        }
    }

    #[test]
    fn quoted_text_comes_back_as_it_was_with_any_line_ending() {
        for seed in 0..3000 {
            let said = format!("a{}z", text(&mut fastrand::Rng::with_seed(seed)));
            let file = format!("---\ndescription: {}\n---\nbody", serde_json::json!(said));
            for file in [format!("\u{feff}{}", file.replace('\n', "\r\n")), file] {
                let expected = FrontMatter {
                    fields: [("description".into(), said.clone())].into(),
                    nested: BTreeSet::new(),
                    body: "body".into(),
                    form: FrontMatterSyntax::Yaml,
                };
                assert_eq!(FrontMatter::read(file.as_bytes()), Ok(expected), "seed {seed}");
            }
        }
    }
}
