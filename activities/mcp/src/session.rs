//! One run's session with one server.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use abide_dispatch::{Delivery, Link, Ticket};
use abide_executor::{Executor, Leash};
use abide_proto::{failure::chain, mask::Mask, message::Part, tool::ToolDefinition};
use rmcp::{
    model::{CallToolRequest, CallToolRequestParams, CancelledNotificationParam, JsonObject, PaginatedRequestParams},
    service::PeerRequestOptions,
};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::{Endpoint, Server, delivery, output::Output, transport};

const LISTING_LIMIT: Duration = Duration::from_secs(30);
const RESET_NOTE: &str =
    "[The connection to this server was lost and opened anew, so any state that it held for you was reset.]";

/// It closes when its last clone is dropped.
#[derive(Clone)]
pub struct Session(Arc<Inner>);

struct Inner {
    service: transport::Service,
    _leash: Option<Leash>,
    output: Output,
    mask: Mask,
    call_timeout: Duration,
    tools: Mutex<Vec<ToolDefinition>>,
    broken: AtomicBool,
    reset_untold: AtomicBool,
}

impl Session {
    /// With `reset`, the first result tells the model that an earlier session was lost.
    pub async fn open(server: &Server, executor: &dyn Executor, mask: &Mask, reset: bool) -> Result<Self, String> {
        let output = Output::new(&server.slug, mask);
        let open = async {
            let (service, leash) = match &server.endpoint {
                Endpoint::Stdio(launch) => {
                    transport::stdio(launch, executor, &output).await.map(|(service, leash)| (service, Some(leash)))?
                }
                Endpoint::Http { url, headers, query } => (transport::http(url, headers, query).await?, None),
            };
            let session = Self(Arc::new(Inner {
                service,
                _leash: leash,
                output: output.clone(),
                mask: mask.clone(),
                call_timeout: server.call_timeout,
                tools: Mutex::default(),
                broken: AtomicBool::new(false),
                reset_untold: AtomicBool::new(reset),
            }));
            session.list_tools().await?;
            Ok(session)
        };
        let limit = server.handshake_limit();
        let why: String = match timeout(limit, open).await {
            Ok(Ok(session)) => return Ok(session),
            Ok(Err(why)) => why,
            Err(_) => format!("it did not answer within {} s", limit.as_secs()),
        };
        Err(mask.text(&format!(
            "cannot connect to the MCP server `{}`: {why}{}",
            server.slug,
            output.last_lines().await
        )))
    }

    pub fn tools(&self) -> Vec<ToolDefinition> {
        self.0.tools.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Whether calls can still go through it. With `fresh`, this asks the server for its tools again.
    pub async fn is_usable(&self, fresh: bool) -> bool {
        let open = !self.0.broken.load(Relaxed) && !self.0.service.is_transport_closed();
        open && (!fresh || matches!(timeout(LISTING_LIMIT, self.list_tools()).await, Ok(Ok(()))))
    }

    async fn list_tools(&self) -> Result<(), String> {
        let Inner { service, mask, .. } = &*self.0;
        let (mut tools, mut cursors, mut cursor) = (Vec::<ToolDefinition>::new(), BTreeSet::new(), None);
        // A server of prompts or resources alone need not know the method.
        while service.peer_info().is_some_and(|server| server.capabilities.tools.is_some()) {
            let page = service.list_tools(Some(PaginatedRequestParams::default().with_cursor(cursor))).await;
            let page = page.map_err(|error| format!("it did not list its tools: {}", chain(&error)))?;
            for tool in page.tools {
                if tools.iter().all(|known| known.name != tool.name) {
                    tools.push(ToolDefinition {
                        name: tool.name.into_owned(),
                        description: mask.text(&tool.description.unwrap_or_default()),
                        input_schema: mask.json(&Value::Object(Arc::unwrap_or_clone(tool.input_schema))),
                    });
                }
            }
            cursor = match page.next_cursor.filter(|next| !next.is_empty()) {
                Some(next) if !cursors.insert(next.clone()) => {
                    return Err("its list of tools goes round in a loop".into());
                }
                Some(next) => Some(next),
                None => break,
            };
        }
        *self.0.tools.lock().unwrap_or_else(PoisonError::into_inner) = tools;
        Ok(())
    }

    async fn exchange(&self, ticket: Ticket<'_>, give_up: impl Future<Output = ()>) -> Delivery {
        let Inner { service, call_timeout, broken, .. } = &*self.0;
        let mut params = CallToolRequestParams::new(ticket.tool().to_owned());
        params.arguments = ticket.arguments().as_object().cloned();
        let mut options = PeerRequestOptions::with_timeout(*call_timeout).reset_timeout_on_progress();
        if let Some((operation, fingerprint)) = ticket.operation() {
            let meta = [
                ("abide/operationId", json!(operation)),
                ("abide/fingerprint", json!(fingerprint)),
                ("opengeniOperationId", json!(operation)),
            ];
            options = options
                .with_meta(meta.into_iter().map(|(key, value)| (key.to_owned(), value)).collect::<JsonObject>().into());
        }
        // Not `call_tool`, which answers `input_required` with a second call of its own.
        let Ok(request) = service.send_cancellable_request(CallToolRequest::new(params).into(), options).await else {
            broken.store(true, Relaxed);
            return Delivery::NotSent("the connection to the server had closed.".into());
        };
        let id = request.id.clone();
        tokio::select! {
            biased;
            response = request.await_response() => {
                broken.fetch_or(response.as_ref().is_err_and(delivery::ends_the_session), Relaxed);
                delivery::of(response)
            }
            () = give_up => {
                let cancellation = CancelledNotificationParam::new(Some(id), Some("the run was cancelled".into()));
                let _ = timeout(Duration::from_millis(500), service.notify_cancelled(cancellation)).await;
                Delivery::Lost("the run was cancelled while it was under way".into())
            }
        }
    }
}

impl Link for Session {
    fn definition(&self, tool: &str) -> Option<ToolDefinition> {
        self.0.tools.lock().unwrap_or_else(PoisonError::into_inner).iter().find(|known| known.name == tool).cloned()
    }

    async fn send(&self, ticket: Ticket<'_>, give_up: impl Future<Output = ()> + Send) -> Delivery {
        let Inner { mask, output, reset_untold, service, .. } = &*self.0;
        match self.exchange(ticket, give_up).await {
            Delivery::Answered(mut result) => {
                mask.parts(&mut result.parts);
                delivery::cut_to_limit(&mut result.parts);
                if reset_untold.swap(false, Relaxed) {
                    result.parts.push(Part::Text(RESET_NOTE.into()));
                }
                Delivery::Answered(result)
            }
            Delivery::NotSent(why) => Delivery::NotSent(mask.text(&why)),
            Delivery::Lost(why) if service.is_transport_closed() => {
                Delivery::Lost(mask.text(&(why + &output.last_lines().await)))
            }
            Delivery::Lost(why) => Delivery::Lost(mask.text(&why)),
        }
    }
}
