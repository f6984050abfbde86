//! Finds a run's datastores and channels during its setup. One that is missing causes a warning, and is left out.

use abide_channel::Template;
use abide_proto::attached::AttachedTool;
use abide_rules::plan::PlannedTool;
use abide_store::Result;
use futures::future::join_all;
use serde_json::{Value, json};

use super::definitions::plan;
use crate::{ToolContext, channels::sending};

const MAX_TEMPLATES: usize = 30;

/// What a run's datastores and channels add to its plan.
#[derive(Default)]
pub struct Attached {
    pub tools: Vec<PlannedTool>,
    /// Sections of the system prompt.
    pub sections: Vec<String>,
    pub warnings: Vec<String>,
}

pub async fn discover(context: &ToolContext<'_>) -> Result<Attached> {
    let mut attached = Attached::default();
    attached.add_datastores(context).await?;
    // A channel names the Agents that may send through it, and a sub-agent is not one of those.
    if context.run_spec.depth == 0 && !context.run_spec.inputs.reads_only {
        attached.add_channels(context).await?;
    }
    Ok(attached)
}

impl Attached {
    async fn add_datastores(&mut self, context: &ToolContext<'_>) -> Result<()> {
        let ToolContext { store, org, run_spec, .. } = *context;
        let mut found: Vec<abide_store::Datastore> = Vec::new();
        for usage in &run_spec.agent.spec.datastore_usages {
            let slug = usage.slug();
            match store.datastore(org, &slug).await? {
                Some(datastore) if usage.datastore_ref.is_within(org) => {
                    if found.iter().all(|known| known.slug != slug) {
                        found.push(datastore);
                    }
                }
                _ => self.warnings.push(format!(
                    "the Datastore `{slug}` is left out, since its organisation has none of that name; apply it"
                )),
            }
        }
        if found.is_empty() {
            return Ok(());
        }
        let slugs: Vec<_> = found.iter().map(|datastore| datastore.slug.as_str()).collect();
        let tools = AttachedTool::OF_RECORDS.into_iter().filter(|tool| !(tool.writes() && run_spec.inputs.reads_only));
        self.tools.extend(tools.map(|tool| plan(tool, &slugs)));
        let entries = found.iter().map(|datastore| {
            let collections: Vec<_> = datastore.spec.collections.iter().map(|collection| &collection.name).collect();
            json!({"datastore": datastore.slug, "description": datastore.spec.description, "collections": collections})
        });
        let advice = "Call describe_datastore before you first use one.";
        self.sections.push(section("available_datastores", entries, advice));
        Ok(())
    }

    async fn add_channels(&mut self, context: &ToolContext<'_>) -> Result<()> {
        let ToolContext { store, templates, org, run_spec, .. } = *context;
        let mut clients = Vec::new();
        for channel in sending::channels(store, org, Some(&run_spec.agent.slug)).await? {
            match sending::client(store, &channel).await? {
                Ok(client) => clients.push((channel, client)),
                Err(why) => self.warnings.push(format!("the channel `{}` is left out: {why}", channel.slug)),
            }
        }
        if clients.is_empty() {
            return Ok(());
        }
        let slugs: Vec<_> = clients.iter().map(|(channel, _)| channel.slug.as_str()).collect();
        self.tools.push(plan(AttachedTool::SendChannelMessage, &slugs));

        let mut sendable: Vec<(&str, Template)> = Vec::new();
        for (slug, read) in
            slugs.iter().zip(join_all(clients.iter().map(|(channel, client)| templates.of(channel, client))).await)
        {
            match read {
                Ok(all) => {
                    sendable.extend(all.into_iter().filter(|it| it.unsupported_reason.is_none()).map(|it| (*slug, it)))
                }
                Err(why) => self.warnings.push(format!("the templates of the channel `{slug}` cannot be read: {why}")),
            }
        }
        if !sendable.is_empty() {
            sendable.sort_by(|(_, a), (_, b)| (&a.name, &a.language).cmp(&(&b.name, &b.language)));
            let entries = sendable.iter().take(MAX_TEMPLATES).map(|(slug, template)| {
                let mut entry = json!(template);
                entry["channel"] = json!(slug);
                entry
            });
            let rest = match sendable.len().saturating_sub(MAX_TEMPLATES) {
                0 => String::new(),
                more => format!(" {more} more are approved, and not shown."),
            };
            let advice = format!("send_channel_message can send these at any time.{rest}");
            self.sections.push(section("available_channel_templates", entries, &advice));
        }
        Ok(())
    }
}

/// Each entry is a line of JSON, in which no text can close the tag.
fn section(tag: &str, entries: impl Iterator<Item = Value>, advice: &str) -> String {
    let lines: String = entries.map(|entry| entry.to_string().replace('<', "\\u003c") + "\n").collect();
    format!("<{tag}>\n{lines}{advice}\n</{tag}>")
}
