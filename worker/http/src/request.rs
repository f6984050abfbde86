//! Puts an RPC's request together from the path, the query, the headers and the body of an HTTP request.

use axum::http::HeaderMap;
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind};
use serde_json::{Map, Value};

use crate::{
    error::ApiError,
    routes::{REQUEST_ID_FIELD, ResponseForm, Route, query_pairs},
};

type Fields = Map<String, Value>;

pub struct HttpRequest<'a> {
    /// The names and decoded values of the path's parameters.
    pub path_parameters: Vec<(String, String)>,
    pub query: &'a str,
    pub headers: &'a HeaderMap,
    pub body: &'a [u8],
}

pub fn to_message(route: &Route, request: &HttpRequest) -> Result<DynamicMessage, ApiError> {
    let fields = Value::Object(collect_fields(route, request).map_err(ApiError::invalid)?);
    abide_api::json::from_value(route.rpc.input(), fields).map_err(|error| ApiError::invalid(error.to_string()))
}

fn collect_fields(route: &Route, request: &HttpRequest) -> Result<Fields, String> {
    let mut fields = read_body(request.body)?;
    for pairs in [&query_pairs(request.query), &request.path_parameters, &route.fixed] {
        for (name, value) in read_pairs(route, pairs)? {
            set_once(&mut fields, name, value)?;
        }
    }
    if route.takes_idempotency_key()
        && let Some(key) = header(request.headers, "Idempotency-Key")?
    {
        set_once(&mut fields, REQUEST_ID_FIELD.into(), key.into())?;
    }
    // A client that reconnects repeats its first URL, so the header overrides where that began.
    if route.response_form() == ResponseForm::RunEventStream
        && let Some(id) = header(request.headers, "Last-Event-ID")?
        && !id.is_empty()
    {
        let seq: u64 = id.parse().map_err(|_| "Last-Event-ID must be the `id` of an event, which is a number")?;
        fields.insert("after".into(), seq.into());
        fields.remove("last");
    }
    for (name, value) in read_pairs(route, &route.defaults)? {
        fields.entry(name).or_insert(value);
    }
    Ok(fields)
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Result<Option<&'a str>, String> {
    headers.get(name).map(|value| value.to_str().map_err(|_| format!("the header {name} must be ASCII"))).transpose()
}

/// The body is JSON whatever its content type says, since `curl -d` calls it a form.
fn read_body(body: &[u8]) -> Result<Fields, String> {
    // Windows puts a byte order mark at the start of a file.
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    if body.trim_ascii().is_empty() {
        return Ok(Fields::new());
    }
    match serde_json::from_slice(body) {
        Ok(Value::Object(fields)) => Ok(fields),
        Ok(_) => Err("the body must be a JSON object".into()),
        Err(error) => Err(format!("the body is not JSON: {error}")),
    }
}

fn set_once(fields: &mut Fields, name: String, value: Value) -> Result<(), String> {
    if fields.get(&name).is_some_and(|earlier| !earlier.is_null() && *earlier != value) {
        return Err(format!("the request gives `{name}` two different values"));
    }
    fields.insert(name, value);
    Ok(())
}

/// A list is written as `a=1&a=2`, and a map as `a=key=value` or `a[key]=value`.
fn read_pairs(route: &Route, pairs: &[(String, String)]) -> Result<Fields, String> {
    let mut fields = Fields::new();
    for (parameter, text) in pairs {
        let unknown = || format!("{} has no parameter `{parameter}`", route.path);
        let (name, bracketed_key) = match parameter.strip_suffix(']').and_then(|rest| rest.split_once('[')) {
            Some((name, key)) => (name, Some(key)),
            None => (parameter.as_str(), None),
        };
        let field = route.rpc.input().get_field_by_name(name).ok_or_else(unknown)?;
        if field.is_map() {
            let entry = bracketed_key.map(|key| (key, text.as_str())).or(text.split_once('='));
            let (key, value) = entry.ok_or_else(|| format!("`{name}` must be like KEY=VALUE"))?;
            if let Value::Object(map) = fields.entry(name).or_insert(Fields::new().into()) {
                set_once(map, key.into(), value.into())?;
            }
        } else if bracketed_key.is_some() {
            return Err(unknown());
        } else if field.is_list() {
            if let Value::Array(list) = fields.entry(name).or_insert(Value::Array(Vec::new())) {
                list.push(read_scalar(&field, text)?);
            }
        } else {
            set_once(&mut fields, name.into(), read_scalar(&field, text)?)?;
        }
    }
    Ok(fields)
}

fn read_scalar(field: &FieldDescriptor, text: &str) -> Result<Value, String> {
    let name = field.name();
    match field.kind() {
        Kind::String | Kind::Bytes | Kind::Enum(_) | Kind::Message(_) => Ok(text.into()),
        Kind::Bool => text.parse().map(Value::Bool).map_err(|_| format!("`{name}` must be true or false")),
        _ => text.parse().map(Value::Number).map_err(|_| format!("`{name}` must be a number")),
    }
}

#[cfg(test)]
mod tests {
    use abide_api::{DecideRequest, StartRunRequest, WatchRunRequest};

    use super::*;

    /// Each parameter of the path is `abc`.
    fn read<T: prost::Message + Default>(
        operation: &str,
        query: &str,
        headers: &[(&'static str, &str)],
        body: &str,
    ) -> Result<T, String> {
        let route = crate::routes::all().iter().find(|route| route.name == operation).unwrap();
        let request = HttpRequest {
            path_parameters: route.path_fields().map(|name| (name.into(), "abc".into())).collect(),
            query,
            headers: &headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect(),
            body: body.as_bytes(),
        };
        to_message(route, &request).map(|message| message.transcode_to().unwrap()).map_err(|error| error.message)
    }

    #[test]
    fn a_start_takes_its_request_id_from_the_header_and_maps_and_lists_from_the_query() {
        let query = "org=acme&skills=a&skills=b%40v2&session_metadata=k%3Dv=w&session_metadata[customer]=7";
        let body = r#"{"name": "support", "message": "Hi"}"#;
        let start: StartRunRequest = read("StartRun", query, &[("idempotency-key", "order-7")], body).unwrap();
        let expected = StartRunRequest {
            org: "acme".into(),
            name: "support".into(),
            message: Some("Hi".into()),
            request_id: Some("order-7".into()),
            skills: vec!["a".into(), "b@v2".into()],
            session_metadata: [("k".into(), "v=w".into()), ("customer".into(), "7".into())].into(),
            ..Default::default()
        };
        assert_eq!(start, expected);
    }

    #[test]
    fn a_decision_needs_no_body_and_its_body_cannot_change_it() {
        let decision: DecideRequest = read("Reject", "", &[], "").unwrap();
        assert_eq!([decision.approval, decision.decision], ["abc", "rejected"]);
        for body in [r#"{"decision": "approved"}"#, r#"{"approval": "def"}"#] {
            let error = read::<DecideRequest>("Reject", "", &[], body).unwrap_err();
            assert!(error.ends_with("two different values"), "{error}");
        }
    }

    #[test]
    fn a_stream_follows_everything_by_default_and_resumes_after_the_last_event_id() {
        let watch: WatchRunRequest = read("WatchRun", "", &[], "").unwrap();
        assert!(watch.follow);
        assert_eq!(watch.view.as_deref(), Some("debug"));

        let query = "after=2&last=5&view=tools&follow=false";
        let resumed: WatchRunRequest = read("WatchRun", query, &[("last-event-id", "9")], "").unwrap();
        let expected =
            WatchRunRequest { run: "abc".into(), after: 9, view: Some("tools".into()), ..Default::default() };
        assert_eq!(resumed, expected);
    }

    #[test]
    fn a_body_may_begin_with_a_byte_order_mark() {
        let start: StartRunRequest = read("StartRun", "", &[], "\u{feff}{\"name\": \"support\"}\r\n").unwrap();
        assert_eq!(start.name, "support");
    }

    #[test]
    fn a_mistake_is_named() {
        let start = |query, body| read::<StartRunRequest>("StartRun", query, &[("idempotency-key", "a")], body);
        let watch = |query, id| read::<WatchRunRequest>("WatchRun", query, &[("last-event-id", id)], "");
        for (error, expected) in [
            (start("", "{").unwrap_err(), "the body is not JSON"),
            (start("", "[]").unwrap_err(), "must be a JSON object"),
            (start("", r#"{"agnet": "a"}"#).unwrap_err(), "agnet"),
            (start("", r#"{"request_id": "b"}"#).unwrap_err(), "`request_id` two different values"),
            (start("session_metadata=a", "").unwrap_err(), "KEY=VALUE"),
            (watch("colour=red", "1").unwrap_err(), "no parameter `colour`"),
            (watch("follow=yes", "1").unwrap_err(), "`follow` must be true or false"),
            (watch("before=x", "1").unwrap_err(), "`before` must be a number"),
            (watch("before=-1", "1").unwrap_err(), "before"),
            (watch("", "x").unwrap_err(), "Last-Event-ID"),
        ] {
            assert!(error.contains(expected), "{error}");
        }
    }
}
