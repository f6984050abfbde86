//! The forms that narrow a list, and the values that they send in a page's address.

use abide_proto::placeholders::Values;
use jiff::civil::Date;
use maud::{Markup, html};
use tonic::Status;

/// Returns the address of a page with those of the fields that are not empty.
pub fn link<'a>(path: &str, fields: impl IntoIterator<Item = (&'a str, &'a String)>) -> String {
    let mut query = url::form_urlencoded::Serializer::new(String::new());
    query.extend_pairs(fields.into_iter().filter(|(_, value)| !value.is_empty()));
    format!("{path}?{}", query.finish()).trim_end_matches('?').into()
}

pub fn form(path: &str, fields: Markup) -> Markup {
    html! { form.search #search method="get" action=(path) role="search" data-plain { (fields) button { "Show" } } }
}

pub fn text_field(label: &str, name: &str, value: &str, example: &str) -> Markup {
    html! { label.field { span { (label) } input type="text" name=(name) value=(value) placeholder=(example); } }
}

pub fn day_fields(since: &str, until: &str) -> Markup {
    html! {
        label.field { span { "From " i { "UTC" } } input type="date" name="since" value=(since); }
        label.field { span { "To" } input type="date" name="until" value=(until); }
    }
}

pub fn given(field: &str) -> Option<String> {
    let field = field.trim();
    if field.is_empty() { None } else { Some(field.into()) }
}

pub fn day(field: &str) -> Result<Option<Date>, Status> {
    let day = given(field).map(|text| text.parse()).transpose();
    day.map_err(|_| Status::invalid_argument("a day has to be like 2027-01-31"))
}

pub fn metadata(field: &str) -> Result<Values, Status> {
    if field.is_empty() {
        return Ok(Values::new());
    }
    let Some((key, value)) = field.split_once('=') else {
        return Err(Status::invalid_argument("metadata has to be like customer=7"));
    };
    Ok(Values::from([(key.into(), value.into())]))
}
