//! The inbox page's order, filters and place. They are all in its address.

use abide_api::ListInboxRequest;
use abide_proto::placeholders::Values;
use maud::{Markup, html};
use serde::Deserialize;
use tonic::Status;

const PAGE_SIZE: u32 = 25;

/// An empty text counts as none, since a form sends all of its fields.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct InboxFilter {
    agent: String,
    tool: String,
    /// One `KEY=VALUE`.
    metadata: String,
    mine: bool,
    newest: bool,
    cursor: String,
}

impl InboxFilter {
    pub fn request(&self) -> Result<ListInboxRequest, Status> {
        let given = |text: &str| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
        let mut metadata = Values::new();
        if let Some(pair) = given(&self.metadata) {
            let (key, value) =
                pair.split_once('=').ok_or(Status::invalid_argument("write the metadata as KEY=VALUE"))?;
            metadata.insert(key.into(), value.into());
        }
        Ok(ListInboxRequest {
            agent: given(&self.agent),
            tool: given(&self.tool),
            metadata,
            mine: self.mine,
            newest_first: self.newest,
            cursor: given(&self.cursor),
            limit: PAGE_SIZE,
            ..Default::default()
        })
    }

    pub fn is_narrowed(&self) -> bool {
        self.mine || [&self.agent, &self.tool, &self.metadata].iter().any(|text| !text.trim().is_empty())
    }

    pub fn is_first_page(&self) -> bool {
        self.cursor.is_empty()
    }

    pub fn form(&self) -> Markup {
        html! {
            details.more #inbox-filters open[self.is_narrowed() || self.newest] {
                summary { "Filter and order" }
                form.inbox-filters method="get" action="/" data-plain data-keep {
                    label.field { span { "Agent" } input name="agent" value=(self.agent); }
                    label.field { span { "Tool" } input name="tool" value=(self.tool); }
                    label.field {
                        span { "Metadata" }
                        input name="metadata" value=(self.metadata) placeholder="customer=7" pattern="[^=]+=.*";
                    }
                    label.choice { input type="checkbox" name="mine" value="true" checked[self.mine]; "Mine to decide" }
                    label.choice { input type="checkbox" name="newest" value="true" checked[self.newest]; "Newest first" }
                    button { "Show" }
                }
            }
        }
    }

    pub fn pager(&self, next_cursor: Option<&str>) -> Markup {
        html! { @if next_cursor.is_some() || !self.is_first_page() {
            nav.pager #pager aria-label="Pages" {
                @if !self.is_first_page() { a.button #first-page href=(self.link("")) { "First" } }
                @if let Some(cursor) = next_cursor { a.button #next-page href=(self.link(cursor)) { "Next" } }
            }
        } }
    }

    fn link(&self, cursor: &str) -> String {
        let flag = |is_set| if is_set { "true" } else { "" };
        let fields = [
            ("agent", self.agent.as_str()),
            ("tool", &self.tool),
            ("metadata", &self.metadata),
            ("mine", flag(self.mine)),
            ("newest", flag(self.newest)),
            ("cursor", cursor),
        ];
        let mut query = url::form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(fields.into_iter().filter(|(_, value)| !value.is_empty()));
        format!("/?{}", query.finish()).trim_end_matches('?').into()
    }
}
