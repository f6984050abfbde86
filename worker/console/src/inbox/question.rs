//! The card for a question, with a form that is built from its schema.

use abide_api::{AnswerRequest, GetQuestionRequest};
use abide_proto::{
    form,
    form::{choices, fields, is_required},
    json::plain,
    question::{Question, Request},
    wording::{asker, line, text},
};
use axum::{Form, extract::Path};
use maud::{Markup, html};
use serde_json::{Map, Value};

use super::{Card, MAX_TITLE_CHARS};
use crate::{
    Result,
    components::{self, Icon},
    user::FormClient,
};

pub fn card(question: &Question, may_decide: bool) -> Markup {
    let Question { id, run, path, server, request, asked_at, .. } = question;
    let message = request.message().trim();
    let (first, rest) = message.split_once('\n').unwrap_or((message, ""));
    let (title, rest) = match first.chars().count() {
        1..=MAX_TITLE_CHARS => (line(first.trim()), rest),
        _ => (format!("A question from {}", asker(server)), message),
    };
    Card { id: format!("question-{id}"), kind: "Question", title, run: *run, path, since: Some(*asked_at) }.render(html! {
        p.muted { "Asked by " (asker(server)) "." }
        // Markdown would change the data in it, such as a path with asterisks.
        @if !rest.trim().is_empty() { p.quote dir="auto" { (text(rest.trim_start_matches('\n'))) } }
        @match request {
            Request::Url { url, .. } => p.code {
                @match components::safe_url(url) {
                    Some(url) => a href=(url) target="_blank" rel="noreferrer" { (url) (Icon::EXTERNAL_LINK) },
                    None => (line(url)),
                }
            },
            Request::Login { user: Some(user), url, .. } => p {
                "Only " (line(user)) " can log in. "
                @if let Some(url) = url { a href=(url) target="_blank" rel="noreferrer" { "Open the login" (Icon::EXTERNAL_LINK) } }
            },
            Request::Login { .. } => p { "Log in from a terminal: " code { "abide login " (line(server)) } },
            Request::Form { .. } => {},
        }
        (components::approvers(question.progress.as_ref()))
        @if may_decide {
            form.stack method="post" autocomplete="off" action={ "/questions/" (id) } data-keep {
                @if let Request::Form { schema, .. } = request {
                    @for (index, (name, field)) in fields(schema).enumerate() { (control(index, name, field, is_required(schema, name))) }
                }
                div.actions {
                    @match request {
                        Request::Form { .. } => button.primary { "Answer" },
                        Request::Url { .. } => button.primary { "I have done it" },
                        Request::Login { .. } => {},
                    }
                    button name="decline" value="true" formnovalidate { "Decline" }
                }
            }
        }
    })
}

/// Renders one field. Fields and choices are submitted by index, so that no name or value has to survive form encoding.
fn control(index: usize, name: &str, field: &Value, is_required: bool) -> Markup {
    let options = options(field);
    let default = &field["default"];
    let kind = field["type"].as_str();
    let is_list = kind == Some("array");
    let caption = html! {
        (line(field["title"].as_str().unwrap_or(name)))
        @if !is_required { " " i { "optional" } }
        @if let Some(about) = field["description"].as_str().filter(|about| !about.is_empty()) { " " small { (text(about)) } }
    };
    if !options.is_empty() {
        let is_default = |value: &Value| default == value || default.as_array().is_some_and(|all| all.contains(value));
        return html! { fieldset.field {
            legend { (caption) }
            div.choices { @for (choice, (value, title)) in options.iter().enumerate() {
                label.choice {
                    input type=(if is_list { "checkbox" } else { "radio" }) name=(index) value=(choice)
                        checked[is_default(value)] required[is_required && !is_list];
                    (line(&title.map_or_else(|| plain(value), Into::into)))
                }
            } }
        } };
    }
    let typed = if default.is_null() { String::new() } else { plain(default) };
    let input = match (kind, field["format"].as_str()) {
        (Some("integer" | "number"), _) => Some("number"),
        (_, Some("uri")) => Some("url"),
        (_, Some(format @ ("email" | "date"))) => Some(format),
        (_, Some("date-time")) => Some("text"),
        _ => None,
    };
    let example = match kind {
        Some("array") => Some("With commas between them, or as JSON"),
        Some("object") => Some("As JSON"),
        _ => (field["format"] == "date-time").then_some("2030-01-31T09:00:00Z"),
    };
    html! { label.field {
        span { (caption) }
        @match input {
            Some(input) => { input type=(input) name=(index) value=(typed) placeholder=[example] required[is_required]
                step=[(kind == Some("number")).then_some("any")] min=[field["minimum"].as_number()] max=[field["maximum"].as_number()]; },
            None => textarea name=(index) rows="1" placeholder=[example] required[is_required] { (typed) },
        }
    } }
}

fn options(field: &Value) -> Vec<(&Value, Option<&str>)> {
    static YES_OR_NO: [Value; 2] = [Value::Bool(true), Value::Bool(false)];
    if field["type"] == "boolean" { YES_OR_NO.iter().zip([Some("Yes"), Some("No")]).collect() } else { choices(field) }
}

pub async fn answer(
    FormClient(mut api): FormClient,
    Path(id): Path<String>,
    Form(sent): Form<Vec<(String, String)>>,
) -> Result<String> {
    let request = GetQuestionRequest { question: id.clone(), ..Default::default() };
    let question: Question = api.get_question(request).await?.into_inner().question.unwrap_or_default().try_into()?;
    let content =
        if let Request::Form { schema, .. } = &question.request { content(schema, &sent) } else { Map::new() };
    let decline = sent.iter().any(|(name, _)| name == "decline");
    let content = Some((&Value::Object(content)).into());
    let answered = api.answer(AnswerRequest { question: id, decline, content, ..Default::default() }).await?;
    let answered: Question = answered.into_inner().question.unwrap_or_default().try_into()?;
    Ok(match answered.pending_progress() {
        Some(progress) => format!("The question still waits: {progress}."),
        None if decline => "The question is declined.".into(),
        None => "The question is answered.".into(),
    })
}

/// Converts a submitted form to JSON. A value that does not fit its field is passed on, so that the worker refuses it
/// with the reason.
fn content(schema: &Value, sent: &[(String, String)]) -> Map<String, Value> {
    let value = |index: usize, name: &str, field: &Value| {
        let mut given = sent.iter().filter(|(key, _)| *key == index.to_string()).map(|(_, text)| text.as_str());
        let options = options(field);
        if !options.is_empty() {
            let mut chosen = given.filter_map(|choice| Some(options.get(choice.parse::<usize>().ok()?)?.0.clone()));
            return match field["type"] == "array" {
                // With no box ticked, a default must not come back.
                true => Some(chosen.collect::<Vec<_>>())
                    .filter(|all| !all.is_empty() || is_required(schema, name) || !field["default"].is_null())
                    .map(Value::Array),
                false => chosen.next(),
            };
        }
        // A default must not come back for a field that has been emptied either.
        let typed = given.next().filter(|typed| !typed.is_empty() || !field["default"].is_null())?;
        let json = typed.parse().ok().filter(|json: &Value| match field["type"].as_str() {
            Some("array") => json.is_array(),
            kind => kind == Some("object"),
        });
        Some(json.unwrap_or_else(|| form::value(field, typed)))
    };
    let named =
        fields(schema).enumerate().map(|(index, (name, field))| Some((name.clone(), value(index, name, field)?)));
    named.flatten().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    fn what_a_form_sends_gets_the_types_of_its_schema() {
        let schema = json!({"properties": {
            "decline": {"type": "string"},
            "size": {"oneOf": [{"const": 1, "title": "Small"}, {"const": 2, "title": "Large"}]},
            "extras": {"type": "array", "items": {"enum": ["a", "b"]}, "default": ["a"]},
            "meal": {"type": "boolean"},
            "price": {"type": "number"},
            "tags": {"type": "array"},
            "note": {"type": "string"},
            "greeting": {"type": "string", "default": "hello"},
        }});
        let sent = [("0", "7"), ("1", "1"), ("3", "1"), ("4", "1.5"), ("5", "x, y"), ("6", ""), ("7", "")];
        assert_eq!(
            Value::Object(super::content(&schema, &sent.map(|(name, text)| (name.into(), text.into())))),
            json!({"decline": "7", "size": 2, "extras": [], "meal": false, "price": 1.5, "tags": ["x", "y"], "greeting": ""})
        );
    }
}
