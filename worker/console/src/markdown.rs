//! Renders a model's Markdown safely. HTML in it is shown as text, nothing is loaded, and links lead only to the web.

use maud::{Markup, PreEscaped, html};
use pulldown_cmark::{Alignment, CodeBlockKind, Event, HeadingLevel, LinkType, Options, Parser, Tag, TagEnd};

use crate::components::safe_url;

pub fn render(untrusted: &str) -> Markup {
    let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
    // This stack holds the closing event of each open link or image.
    let mut endings: Vec<Event> = Vec::new();
    let end_of_anchor = Event::InlineHtml("</a>".into());
    // The levels, as written, of the headings that the text is under.
    let mut outline: Vec<HeadingLevel> = Vec::new();
    // Rendered headings begin below the page's own headings, and skip no level.
    let depth = |outline: &[HeadingLevel]| HeadingLevel::try_from(outline.len() + 2).unwrap_or(HeadingLevel::H6);
    let mut events = Vec::new();
    for event in Parser::new_ext(untrusted, options) {
        match event {
            Event::Start(
                ref tag @ (Tag::Link { ref dest_url, link_type, .. } | Tag::Image { ref dest_url, link_type, .. }),
            ) => {
                let mailto = if link_type == LinkType::Email { "mailto:" } else { "" };
                let is_inside_link = endings.contains(&end_of_anchor);
                let url = if is_inside_link { None } else { safe_url(&format!("{mailto}{dest_url}")) };
                endings.push(match url {
                    Some(_) => end_of_anchor.clone(),
                    None if link_type == LinkType::Autolink => Event::Text("".into()),
                    None => Event::Text(format!(" ({dest_url})").into()),
                });
                events.extend(url.map(|url| {
                    let anchor = html! { a href=(url) title=(url) target="_blank" rel="noreferrer" {} };
                    Event::InlineHtml(anchor.0.trim_end_matches("</a>").to_owned().into())
                }));
                if matches!(tag, Tag::Image { .. }) {
                    events.push(Event::Text("Image: ".into()));
                }
            }
            Event::End(TagEnd::Link | TagEnd::Image) => events.extend(endings.pop()),
            Event::Start(Tag::Heading { level, .. }) => {
                outline.retain(|outer| *outer < level);
                outline.push(level);
                events.push(Event::Start(Tag::Heading {
                    level: depth(&outline),
                    id: None,
                    classes: Vec::new(),
                    attrs: Vec::new(),
                }));
            }
            Event::End(TagEnd::Heading(_)) => events.push(Event::End(TagEnd::Heading(depth(&outline)))),
            other => events.push(sanitise(other)),
        }
    }
    let mut markup = String::new();
    pulldown_cmark::html::push_html(&mut markup, events.into_iter());
    html! { div.prose dir="auto" { (PreEscaped(markup)) } }
}

/// Rewrites an event so that none of the untrusted text becomes HTML or an attribute.
fn sanitise(event: Event<'_>) -> Event<'_> {
    match event {
        Event::Html(markup) | Event::InlineHtml(markup) => Event::Text(markup),
        Event::Start(Tag::HtmlBlock | Tag::CodeBlock(_)) => Event::Start(Tag::CodeBlock(CodeBlockKind::Indented)),
        Event::End(TagEnd::HtmlBlock) => Event::End(TagEnd::CodeBlock),
        // Alignment would be written as an inline style, which the content security policy forbids.
        Event::Start(Tag::Table(columns)) => Event::Start(Tag::Table(vec![Alignment::None; columns.len()])),
        Event::TaskListMarker(done) => Event::Text(if done { "☑ " } else { "☐ " }.into()),
        Event::SoftBreak => Event::HardBreak,
        other => other,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn markup_stays_text_and_only_web_links_stay_links() {
        let anchor =
            r#"<a href="https://a.example/?x=%22" title="https://a.example/?x=%22" target="_blank" rel="noreferrer">"#;
        for (markdown, expected) in [
            ("**a** <b onclick=x>", "<p><strong>a</strong> &lt;b onclick=x&gt;</p>".to_owned()),
            ("<script>x</script>", "<pre><code>&lt;script&gt;x&lt;/script&gt;</code></pre>".into()),
            (
                "[a](JaVaScRiPt:x) [b](/sign-in) [c](//h) <data:x>",
                "<p>a (JaVaScRiPt:x) b (/sign-in) c (//h) data:x</p>".into(),
            ),
            ("[a](java&#9;script:x)", "<p>a (java\tscript:x)</p>".into()),
            (r#"![a](https://a.example/?x=")"#, format!("<p>{anchor}Image: a</a></p>")),
            (
                r#"[![a](https://b.example)](https://a.example/?x=")"#,
                format!("<p>{anchor}Image: a (https://b.example)</a></p>"),
            ),
            ("```x\tcard\ny\n```", "<pre><code>y\n</code></pre>".into()),
            ("## a\n#### b\n# c", "<h3>a</h3>\n<h4>b</h4>\n<h3>c</h3>".into()),
        ] {
            assert_eq!(super::render(markdown).0, format!("<div class=\"prose\" dir=\"auto\">{expected}\n</div>"));
        }
    }
}
