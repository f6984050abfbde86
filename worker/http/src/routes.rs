//! Reads the routes from the `route` options of the service's RPCs.

use std::sync::LazyLock;

use abide_api::{HttpRoute, http_route::Path};
use axum::http::Method;
use prost_reflect::{FieldDescriptor, Kind, MethodDescriptor, ServiceDescriptor, Value};

/// The field of a request that the header `Idempotency-Key` sets.
pub const REQUEST_ID_FIELD: &str = "request_id";

pub struct Route {
    pub rpc: MethodDescriptor,
    /// The operation's name in OpenAPI.
    pub name: String,
    pub method: Method,
    pub path: String,
    /// The names and values of the fields that the route sets.
    pub fixed: Vec<(String, String)>,
    /// The names and values of the fields that the route sets unless the request does.
    pub defaults: Vec<(String, String)>,
    /// If this is set, the answer is that field and not the whole response.
    pub response_field: Option<FieldDescriptor>,
}

/// How a route sends what its RPC returns.
#[derive(Clone, Copy, PartialEq)]
pub enum ResponseForm {
    Json,
    Bytes,
    EventStream,
    /// An event stream in which a run's stored events have ids, from which a client can resume.
    RunEventStream,
}

pub fn all() -> &'static [Route] {
    static ROUTES: LazyLock<Vec<Route>> = LazyLock::new(|| service().methods().flat_map(routes_of).collect());
    &ROUTES
}

fn service() -> ServiceDescriptor {
    abide_api::json::pool().get_service_by_name("abide.v1.AbideService").expect("the .proto files have the service")
}

fn routes_of(rpc: MethodDescriptor) -> Vec<Route> {
    let extension = rpc.parent_pool().get_extension_by_name("abide.v1.route").expect("route.proto has the option");
    let options = rpc.options();
    let declared = options.get_extension(&extension);
    let messages = declared.as_list().unwrap_or_default().iter().filter_map(Value::as_message);
    messages.map(|option| Route::new(&rpc, option.transcode_to().expect("the option is an HttpRoute"))).collect()
}

impl Route {
    fn new(rpc: &MethodDescriptor, option: HttpRoute) -> Self {
        let (method, path) = match option.path.expect("a route has a path") {
            Path::Get(path) => (Method::GET, path),
            Path::Post(path) => (Method::POST, path),
            Path::Delete(path) => (Method::DELETE, path),
        };
        let response_field = match option.response.as_str() {
            "" => None,
            name => Some(rpc.output().get_field_by_name(name).unwrap_or_else(|| panic!("{path} has no field {name}"))),
        };
        Self {
            rpc: rpc.clone(),
            name: if option.name.is_empty() { rpc.name().into() } else { option.name },
            method,
            path,
            fixed: query_pairs(&option.fixed),
            defaults: query_pairs(&option.defaults),
            response_field,
        }
    }

    pub fn path_fields(&self) -> impl Iterator<Item = &str> {
        self.path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'))
    }

    /// Returns the fields that a request sets in its body or its query.
    pub fn free_fields(&self) -> Vec<FieldDescriptor> {
        let is_bound = |name: &str| {
            self.path_fields().any(|bound| bound == name) || self.fixed.iter().any(|(bound, _)| bound == name)
        };
        self.rpc.input().fields().filter(|field| !is_bound(field.name())).collect()
    }

    pub fn takes_idempotency_key(&self) -> bool {
        self.rpc.input().get_field_by_name(REQUEST_ID_FIELD).is_some()
    }

    pub fn response_form(&self) -> ResponseForm {
        if self.response_field.as_ref().is_some_and(|field| field.kind() == Kind::Bytes) {
            ResponseForm::Bytes
        } else if self.rpc.name() == "WatchRun" {
            ResponseForm::RunEventStream
        } else if self.rpc.is_server_streaming() {
            ResponseForm::EventStream
        } else {
            ResponseForm::Json
        }
    }
}

pub fn query_pairs(query: &str) -> Vec<(String, String)> {
    url::form_urlencoded::parse(query.as_bytes()).into_owned().collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_rpc_has_a_route() {
        for rpc in service().methods() {
            assert!(all().iter().any(|route| route.rpc == rpc), "give {} an `option (route)`", rpc.name());
        }
    }

    #[test]
    fn routes_have_names_of_their_own_and_name_fields_that_exist() {
        let mut names = BTreeSet::new();
        for route in all() {
            assert!(names.insert(&route.name), "two routes are called {}", route.name);
            let preset = route.fixed.iter().chain(&route.defaults).map(|(name, _)| name.as_str());
            for name in route.path_fields().chain(preset) {
                assert!(route.rpc.input().get_field_by_name(name).is_some(), "{} has no field {name}", route.name);
            }
        }
    }

    #[test]
    fn a_query_can_hold_every_field_of_a_route_without_a_body() {
        for route in all().iter().filter(|route| route.method != Method::POST) {
            for field in route.free_fields() {
                let fits = match field.kind() {
                    Kind::Message(message) => message.is_map_entry() || message.name() == "Timestamp",
                    _ => true,
                };
                assert!(fits, "{} needs a body for its field {}", route.name, field.name());
            }
        }
    }
}
