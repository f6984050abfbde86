//! Small components that several pages use, such as icons, badges and pagination.

use std::ops::Range;

pub use abide_proto::wording::{dollars, number};
use abide_proto::{
    approvers::ApprovalProgress,
    id::RunId,
    wording::{line, short, text},
};
use jiff::Timestamp;
use maud::{Markup, Render, html};
use serde::Deserialize;
use serde_json::Value;
use url::Url;

/// An SVG path in a square of 16 by 16.
#[derive(Clone, Copy)]
pub struct Icon(&'static str);

impl Icon {
    pub const INBOX: Self = Self("M2 9l1.8-6h8.4L14 9v4H2zM2 9h3.5l1 1.5h3l1-1.5H14");
    pub const PULSE: Self = Self("M1.5 8h3l2-5 3 10 2-5h3");
    pub const QUESTION: Self = Self("M8 1.5a6.5 6.5 0 100 13 6.5 6.5 0 000-13zM6.2 6.3A1.8 1.8 0 118 8.2v.8M8 11.3v.1");
    pub const BARS: Self = Self("M3 13.5v-5M8 13.5v-11M13 13.5v-7.5");
    pub const SERVER: Self = Self("M2 2.5h12V7H2zM2 9h12v4.5H2zM4.5 4.75h.1M4.5 11.25h.1");
    pub const BLOCKS: Self = Self("M2 2h5v5H2zM2 9h5v5H2zM9 9h5v5H9zM11.5 2v5M9 4.5h5");
    pub const CHECK: Self = Self("M3 8.5l3.2 3.2L13 4.5");
    pub const CROSS: Self = Self("M4 4l8 8M12 4l-8 8");
    pub const OUT: Self = Self("M3 8h10M9 4l4 4-4 4");
    pub const BACK: Self = Self("M13 8H3M7 4L3 8l4 4");
    pub const EXTERNAL_LINK: Self = Self("M5 11l6-6M6 5h5v5");
    pub const PERSON: Self = Self("M8 2.5a2.5 2.5 0 100 5 2.5 2.5 0 000-5zM3 13.5c.4-2.4 2.3-3.7 5-3.7s4.6 1.3 5 3.7");
    pub const SPEECH: Self = Self("M2.5 3h11v8H7.5l-3 2.5V11h-2z");
    pub const ALERT: Self = Self("M8 3.5V9M8 12.2v.1");
    pub const FILE: Self = Self("M3.5 1.8h6l3 3v9.4h-9zM9.5 1.8v3h3");
    pub const DOT: Self = Self("M8 6.8a1.2 1.2 0 100 2.4 1.2 1.2 0 000-2.4z");
}

impl Render for Icon {
    fn render(&self) -> Markup {
        html! { svg.icon viewBox="0 0 16 16" aria-hidden="true" { path d=(self.0) {} } }
    }
}

/// Returns the CSS class that colours a state.
pub fn tone(state: &str) -> &'static str {
    match state {
        "completed" | "approved" | "ready" | "free" | "free, repeatable" => "good",
        "failed" | "terminated" | "rejected" | "conflict" => "bad",
        "waiting" | "paused" | "needs approval" | "awaiting review" => "warn",
        "running" | "installing" | "capturing" => "busy",
        _ => "still",
    }
}

pub fn badge(state: impl ToString) -> Markup {
    let state = state.to_string().replace('_', " ");
    html! { span.badge.(tone(&state)) { (state) } }
}

pub fn heading(title: &str, about: &str, beside: Markup) -> Markup {
    html! { header.heading { div { h1 { (title) } p.muted { (about) } } (beside) } }
}

pub fn empty(icon: Icon, title: &str, hint: Markup) -> Markup {
    html! { div.empty #empty { (icon) h2 { (title) } p.muted { (hint) } } }
}

/// Each tab is a name, a link, and whether it is selected.
pub fn tabs(label: &str, tabs: impl IntoIterator<Item = (String, String, bool)>) -> Markup {
    html! { nav.tabs aria-label=(label) {
        @for (name, link, is_chosen) in tabs { a href=(link) aria-current=[is_chosen.then_some("true")] { (name) } }
    } }
}

/// The script converts the time to the user's time zone. `style` is `ago`, `date` or `clock`.
pub fn time(at: Timestamp, style: &str) -> Markup {
    html! { time datetime=(at) data-style=(style) { (at.strftime("%Y-%m-%d %H:%M UTC")) } }
}

pub fn run_link(run: RunId, path: &str) -> Markup {
    html! { a href={ "/runs/" (run) } { (line(path)) " " span.id { (short(run)) } } }
}

/// Accepts only an absolute `http`, `https` or `mailto` address.
pub fn safe_url(address: &str) -> Option<Url> {
    Url::parse(address).ok().filter(|url| matches!(url.scheme(), "http" | "https" | "mailto"))
}

/// Says who has approved and who is missing.
pub fn approvers(progress: Option<&ApprovalProgress>) -> Markup {
    let Some(ApprovalProgress { approved_by, missing, answer }) = progress else { return html! {} };
    html! {
        @if !approved_by.is_empty() {
            p {
                "Approved by " b { (line(&approved_by.join(", "))) }
                @if let Some(answer) = answer { ", with " code { (line(answer)) } ". Another answer voids that" }
                "."
            }
        }
        @for missing in missing { p { "Needs " (line(&missing.to_string())) "." } }
    }
}

/// Renders a call's arguments in full. Strings are shown without JSON's escapes, and other values are styled
/// differently.
pub fn arguments(arguments: &Value) -> Markup {
    let value = |value: &Value| match value {
        Value::String(words) if !words.is_empty() => html! { (text(words)) },
        other => html! { span.literal { (text(&format!("{other:#}"))) } },
    };
    html! { div.code tabindex="0" role="group" aria-label="Arguments" {
        @match arguments.as_object().filter(|fields| !fields.is_empty()) {
            Some(fields) => dl.arguments { @for (name, field) in fields { dt { (line(name)) } dd { (value(field)) } } },
            None => (value(arguments)),
        }
    } }
}

pub fn code(untrusted: &str) -> Markup {
    html! { div.code tabindex="0" { (text(untrusted)) } }
}

/// The API's messages begin in lower case, and have no full stop.
pub fn sentence(message: &str) -> String {
    let mut letters = message.trim_end().trim_end_matches('.').chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}

/// The query parameter `page`, which counts from 1.
#[derive(Clone, Copy, Deserialize)]
pub struct Paging {
    #[serde(default)]
    page: u32,
}

impl Paging {
    const SIZE: u32 = 25;

    pub fn indices(self) -> Range<u32> {
        let first = self.page.saturating_sub(1).saturating_mul(Self::SIZE);
        first..first.saturating_add(Self::SIZE)
    }

    /// Returns the last page if this one is beyond it.
    pub fn within(self, total: u64) -> Self {
        Self { page: self.page.min(total.div_ceil(Self::SIZE.into()) as u32).max(1) }
    }

    pub fn of<T>(self, all: &[T]) -> &[T] {
        let Range { start, end } = self.indices();
        all.get(start as usize..all.len().min(end as usize)).unwrap_or_default()
    }

    pub fn links(self, total: u64) -> Markup {
        let first = u64::from(self.indices().start) + 1;
        let last = total.min(self.indices().end.into());
        html! { @if total > Self::SIZE.into() {
            nav.pager #pager aria-label="Pages" {
                span.muted { (number(first)) "–" (number(last)) " of " (number(total)) }
                @if self.page > 1 { a.button href={ "?page=" (self.page - 1) } { "Previous" } }
                @if last < total { a.button href={ "?page=" (self.page + 1) } { "Next" } }
            }
        } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_beyond_the_last_is_the_last() {
        let all: Vec<_> = (0..60).collect();
        assert_eq!(Paging { page: u32::MAX }.within(60).of(&all), &all[50..]);
        assert_eq!(Paging { page: 0 }.within(0).indices(), 0..25);
    }
}
