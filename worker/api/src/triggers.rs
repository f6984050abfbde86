//! Lists triggers with their last deliveries, and tries a payload on one.

use abide_api::{Convert, ListTriggersRequest, ListTriggersResponse, Page, TestTriggerRequest};
use abide_documents::trigger_status::{TriggerPreview, TriggerStatus};
use abide_runs::WebhookRequest;

use super::{Api, Result};

impl Api {
    pub(super) async fn list_triggers(&self, request: ListTriggersRequest) -> Result<ListTriggersResponse> {
        let page = Page::read("triggers", request.limit, request.cursor.as_deref())?;
        let triggers = match &request.name {
            Some(name) => vec![self.store.trigger(&request.org, name).await?],
            None => self.store.triggers(&request.org).await?,
        };
        let (triggers, next_cursor) = page.select(triggers, |trigger| trigger.slug.clone());
        let mut statuses = Vec::new();
        for trigger in triggers {
            statuses.push(TriggerStatus {
                deliveries: self.store.last_deliveries(&trigger).await?,
                path: format!("/triggers/{}/{}", trigger.org, trigger.slug),
                name: trigger.slug,
                scheme: trigger.spec.signature.scheme,
                target: trigger.spec.target.slug,
                sends_event: trigger.spec.event.is_some(),
            });
        }
        Ok(ListTriggersResponse { triggers: statuses.into_api(), next_cursor })
    }

    pub(super) async fn test_trigger(&self, request: TestTriggerRequest) -> Result<TriggerPreview> {
        let trigger = self.store.trigger(&request.org, &request.name).await?;
        let headers = request.headers.into_iter().map(|(name, value)| (name.to_ascii_lowercase(), value)).collect();
        let webhook = WebhookRequest { headers, body: &request.payload };
        Ok(self.runs.preview_delivery(&trigger, webhook, self.activities.expression_runner()).await)
    }
}
