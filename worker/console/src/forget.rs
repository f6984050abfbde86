//! The page that says what there is of a customer, and erases it.

use abide_api::ForgetRequest;
use abide_proto::wording::line;
use axum::{Form, extract::Query};
use maud::{Markup, html};
use serde::Deserialize;
use tonic::Status;

use crate::{
    Result, components,
    layout::Section,
    user::{FormClient, User},
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CustomerForm {
    key: String,
    value: String,
    /// The value, as the person has typed it a second time.
    confirmation: String,
}

impl CustomerForm {
    fn request(&self) -> ForgetRequest {
        ForgetRequest { metadata: [(self.key.trim().into(), self.value.clone())].into(), ..Default::default() }
    }
}

pub async fn page(mut user: User, Query(customer): Query<CustomerForm>) -> Result<Markup> {
    let mut found = None;
    if !customer.key.is_empty() && !customer.value.is_empty() {
        found = Some(user.api.forget(customer.request()).await?.into_inner());
    }
    let body = html! {
        (components::heading("Forget a customer", "This ends their runs, and erases their sessions, files, records and logins.", html! {}))
        div.stack {
            form.card method="get" action="/forget" data-plain {
                label.field { span { "Metadata key, or end_user" } input name="key" value=(customer.key) placeholder="customer" required; }
                label.field { span { "Value" } input name="value" value=(customer.value) required; }
                div.actions { button { "Show what would go" } }
            }
            @if let Some(found) = found {
                form.card method="post" action="/forget" {
                    p #found { "Forgetting " b { (line(&customer.key)) "=" (line(&customer.value)) } " would erase " (found.summary()) "." }
                    input type="hidden" name="key" value=(customer.key);
                    input type="hidden" name="value" value=(customer.value);
                    label.field { span { "This cannot be undone. Type the value again" } input name="confirmation" autocomplete="off" required; }
                    div.actions { button.danger { "Erase" } }
                }
            }
        }
    };
    user.page(Section::Forget, "Forget a customer", body).await
}

pub async fn erase(FormClient(mut api): FormClient, Form(customer): Form<CustomerForm>) -> Result<String> {
    if customer.confirmation != customer.value {
        return Err(Status::invalid_argument("the two values differ, so nothing was erased").into());
    }
    let report = api.forget(ForgetRequest { confirm: true, ..customer.request() }).await?.into_inner();
    Ok(format!("Erased {}.", report.summary()))
}
