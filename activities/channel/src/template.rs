//! WhatsApp's message templates: what each needs, and whether a send gives that.

use std::collections::BTreeMap;

use abide_proto::{channel::FilledTemplate, json::plain, names::did_you_mean};
use serde::Serialize;
use serde_json::Value;

use crate::{items, text};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Template {
    pub name: String,
    pub language: String,
    pub category: String,
    pub parameters: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub needs_header_image_link: bool,
    pub body: String,
    /// What it needs that a send cannot give.
    #[serde(skip)]
    pub unsupported_reason: Option<String>,
}

impl Template {
    /// Reads an entry of WhatsApp's list of templates.
    pub fn read(listed: &Value) -> Self {
        let kind = |part: &Value, key: &str| text(&part[key]).to_lowercase();
        let component =
            |wanted| items(&listed["components"]).find(|it| kind(it, "type") == wanted).unwrap_or(&Value::Null);
        let header = component("header");
        let body = text(&component("body")["text"]);
        let is_fixed = |button: &Value| match kind(button, "type").as_str() {
            "quick_reply" | "phone_number" => true,
            "url" => placeholders(text(&button["url"])).is_empty(),
            _ => false,
        };
        let is_plain = |part: &Value| matches!(kind(part, "type").as_str(), "header" | "body" | "footer" | "buttons");
        let unsupported_reason = match kind(header, "format").as_str() {
            _ if kind(listed, "category") == "authentication" => Some("it is for authentication codes".into()),
            _ if !items(&listed["components"]).all(is_plain) => Some("it has parts such as a carousel".into()),
            _ if !items(&component("buttons")["buttons"]).all(is_fixed) => Some("a button needs a value".into()),
            _ if !placeholders(text(&header["text"])).is_empty() => Some("its header needs a value".into()),
            "" | "text" | "image" => None,
            other => Some(format!("its header needs a {other}")),
        };
        Self {
            name: text(&listed["name"]).into(),
            language: text(&listed["language"]).into(),
            category: kind(listed, "category"),
            parameters: placeholders(body),
            needs_header_image_link: kind(header, "format") == "image",
            body: body.into(),
            unsupported_reason,
        }
    }

    fn check_parameters(&self, filled: &FilledTemplate) -> Result<(), String> {
        let name = &self.name;
        let given = &filled.parameters;
        if let Some(why) = &self.unsupported_reason {
            return Err(format!("the template `{name}` cannot be sent from here, since {why}"));
        }
        if given.len() != self.parameters.len() || !self.parameters.iter().all(|key| given.contains_key(key)) {
            return Err(format!(
                "the template `{name}` takes exactly these parameters: [{}]",
                self.parameters.join(", ")
            ));
        }
        match (self.needs_header_image_link, &filled.header_image_link) {
            (true, None) => Err(format!("the template `{name}` needs `header_image_link`")),
            (false, Some(_)) => Err(format!("the template `{name}` has no image; leave `header_image_link` out")),
            _ => Ok(()),
        }
    }
}

/// Fills in a send's `template`, which is a name or a map. If the list could not be read, only WhatsApp checks the result.
pub fn fill_template(asked: &Value, approved: Result<Vec<Template>, String>) -> Result<FilledTemplate, String> {
    let parameters: BTreeMap<_, _> = match &asked["parameters"] {
        Value::Object(named) => named.iter().map(|(key, value)| (key.clone(), plain(value))).collect(),
        list => (1..).zip(items(list)).map(|(position, value)| (format!("{position}"), plain(value))).collect(),
    };
    let is_invalid =
        |value: &str| value.trim().is_empty() || value.contains(['\n', '\r', '\t']) || value.contains("     ");
    if let Some((key, _)) = parameters.iter().find(|(_, value)| is_invalid(value)) {
        return Err(format!(
            "the parameter `{key}` has to be one line of text, with no tab and at most 4 spaces in a row"
        ));
    }
    let header_image_link = asked["header_image_link"].as_str().filter(|link| !link.is_empty()).map(str::to_owned);
    if header_image_link.as_ref().is_some_and(|link| !link.starts_with("https://")) {
        return Err("`header_image_link` has to start with https://".into());
    }
    let name = text(asked.get("name").unwrap_or(asked));
    let language = text(&asked["language"]);
    let mut filled = FilledTemplate { name: name.into(), language: language.into(), parameters, header_image_link };
    let approved = match approved {
        Ok(approved) => approved,
        Err(why) if language.is_empty() => {
            return Err(format!("give `language`, since the templates cannot be read: {why}"));
        }
        Err(_) => return Ok(filled),
    };
    let same_name: Vec<_> = approved.iter().filter(|template| template.name == name).collect();
    let template = match same_name[..] {
        [] => {
            let hint = did_you_mean(name, approved.iter().map(|template| template.name.as_str()));
            return Err(format!("there is no approved template `{name}`{}", hint.unwrap_or_default()));
        }
        [only] if language.is_empty() => only,
        _ => same_name.iter().find(|template| template.language == language).ok_or_else(|| {
            let languages: Vec<_> = same_name.iter().map(|template| template.language.as_str()).collect();
            format!("give `language`: the template `{name}` is approved in {}", languages.join(", "))
        })?,
    };
    filled.language.clone_from(&template.language);
    template.check_parameters(&filled).map(|()| filled)
}

/// Lists each placeholder once, in the order of the text.
fn placeholders(text: &str) -> Vec<String> {
    let mut names = Vec::new();
    for (name, _) in text.split("{{").skip(1).filter_map(|rest| rest.split_once("}}")) {
        if !names.iter().any(|known| known == name.trim()) {
            names.push(name.trim().to_owned());
        }
    }
    names
}
