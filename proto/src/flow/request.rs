//! From a task's arguments to an HTTP request's, as pure functions.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value, json};
use url::Url;

use super::problem::{Problem, Trouble};
use crate::json::{items, plain};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// Fills in each `{name}` of an address.
pub fn expand(template: &str, values: &Value) -> Result<String, Problem> {
    let (mut filled, mut rest) = (String::new(), template);
    while let Some((before, after)) = rest.split_once('{')
        && let Some((name, tail)) = after.split_once('}')
    {
        let value =
            values.get(name).filter(|value| !value.is_null() && !value.is_array() && !value.is_object()).map(plain);
        let value = value.filter(|value| !matches!(&**value, "." | ".."));
        let value = value
            .ok_or_else(|| Trouble::Expression.because(format!("the address needs `{name}`, as text or a number")))?;
        (filled, rest) = (format!("{filled}{before}{}", utf8_percent_encode(&value, RESERVED)), tail);
    }
    Ok(filled + rest)
}

/// Finds the operation in a document of version 2 or 3, and gives the arguments of the same call as `call: http`.
pub fn of_openapi(api: &Value, source: Option<&Url>, with: &Value) -> Result<Value, Problem> {
    let (id, unusable) = (&with["operation_id"], |why: String| Trouble::Configuration.because(why));
    let found = api["paths"].as_object().into_iter().flatten().find_map(|(path, item)| {
        let (method, operation) = item.as_object()?.iter().find(|(_, operation)| operation["operationId"] == *id)?;
        Some((path, item, method, operation))
    });
    let (path, item, method, operation) =
        found.ok_or_else(|| unusable(format!("the OpenAPI document has no operation {id}")))?;

    let mut given = with["parameters"].as_object().cloned().unwrap_or_default();
    let mut places = json!({"path": {}, "query": {}, "header": {}, "formData": {}, "cookie": {}, "body": {}});
    for parameter in items(&operation["parameters"]).chain(items(&item["parameters"])) {
        let parameter =
            parameter["$ref"].as_str().and_then(|pointer| api.pointer(pointer.strip_prefix('#')?)).unwrap_or(parameter);
        let (name, place) = (plain(&parameter["name"]), plain(&parameter["in"]));
        match given.shift_remove(&name).filter(|value| !value.is_null()) {
            Some(value) => places[&place][&name] = value,
            None if parameter["required"] == true && places[&place][&name].is_null() && place != "body" => {
                return Err(unusable(format!("the operation {id} needs the parameter `{name}`")));
            }
            None => {}
        }
    }
    // What names no parameter is the body.
    let declared = places["body"].as_object().and_then(|body| body.values().next()).cloned();
    let mut body =
        declared.or(given.shift_remove("body")).or((!given.is_empty()).then(|| given.into())).unwrap_or_default();
    if places["formData"] != Value::Object(Map::new()) {
        (body, places["header"]["content-type"]) =
            (places["formData"].take(), "application/x-www-form-urlencoded".into());
    }

    let server = [operation, item, api].into_iter().find_map(|owner| owner["servers"].get(0));
    let base = match (server, api["host"].as_str()) {
        (Some(server), _) => (server["variables"].as_object().into_iter().flatten())
            .fold(plain(&server["url"]), |url, (name, variable)| {
                url.replace(&format!("{{{name}}}"), &plain(&variable["default"]))
            }),
        (None, Some(host)) => format!(
            "{}://{host}{}",
            api["schemes"][0].as_str().or(source.map(Url::scheme)).unwrap_or("https"),
            plain(&api["basePath"])
        ),
        (None, None) => api["basePath"].as_str().unwrap_or("/").into(),
    };
    let base = Url::options()
        .base_url(source)
        .parse(&base)
        .map_err(|_| unusable("the OpenAPI document names no server".into()))?;
    Ok(json!({
        "method": method, "endpoint": format!("{}{}", base.as_str().trim_end_matches('/'), expand(path, &places["path"])?),
        "query": places["query"], "headers": places["header"], "body": body,
        "authentication": with["authentication"], "output": with["output"], "redirect": with["redirect"],
    }))
}
