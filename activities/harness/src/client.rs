//! The client side of the Agent Client Protocol. Each message from a harness either becomes a [`Happening`] or is
//! answered here.

use std::{collections::HashMap, io, sync::Arc, time::Instant};

use abide_api::MAX_MESSAGE_BYTES;
use agent_client_protocol::{
    Agent, Client, Error, Lines, Responder, UntypedMessage, V1, on_receive_notification, on_receive_request,
    v1::{
        ConnectionTo,
        schema::{
            PermissionOption, PermissionOptionKind, RequestPermissionOutcome, RequestPermissionRequest,
            RequestPermissionResponse, SelectedPermissionOutcome,
        },
    },
};
use futures::{SinkExt, TryStreamExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{Notify, mpsc, oneshot},
};
use tokio_util::codec::{AnyDelimiterCodec, FramedRead, FramedWrite, LinesCodec};

use crate::{Answer, Happening, OwnCall, Request, Spent};

/// Handles the notifications and requests that one harness sends.
#[derive(Clone)]
pub(crate) struct Listener {
    pub happenings: mpsc::Sender<Happening>,
    pub turn: Arc<Mutex<Turn>>,
    /// It is notified of each update that arrives outside a turn.
    pub stirred: Arc<Notify>,
}

/// The harness's own calls in the current turn, by id. It is `None` outside a turn, when updates are ignored. An
/// example is the history that `session/load` replays.
pub(crate) type Turn = Option<HashMap<String, OwnCall>>;

impl Listener {
    /// Sends the connection to `connected`, and serves it until the harness closes its output.
    pub async fn serve(
        self,
        stdin: impl AsyncWrite + Send + 'static,
        stdout: impl AsyncRead + Send + 'static,
        connected: oneshot::Sender<ConnectionTo<Agent>>,
    ) -> Result<(), Error> {
        let outgoing = SinkExt::<String>::sink_map_err(FramedWrite::new(stdin, LinesCodec::new()), io::Error::other);
        let lines = AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), MAX_MESSAGE_BYTES);
        let too_long = |_| io::Error::other(format!("it has sent a line of over {} MiB", MAX_MESSAGE_BYTES >> 20));
        let incoming = FramedRead::new(stdout, lines).map_ok(|line| String::from_utf8_lossy(&line).into_owned());
        let incoming = incoming.map_err(too_long);
        // Many harnesses print a banner to stdout.
        let incoming = incoming.try_filter(|line| std::future::ready(line.trim_start().starts_with('{')));
        let updates = self.clone();
        let requests = self;
        Client
            .v1()
            .on_receive_notification(
                async move |message: UntypedMessage, _| {
                    updates.hear(&message.params["update"]).await;
                    Ok(())
                },
                on_receive_notification!(),
            )
            .on_receive_request(
                async move |request: RequestPermissionRequest, responder, _| requests.ask(request, responder).await,
                on_receive_request!(),
            )
            .on_receive_request(
                async |request: UntypedMessage, responder: Responder<Value, V1>, _| match request.method() {
                    // If this request were refused, Cursor would ask its question as a request for permission.
                    "cursor/ask_question" => responder.respond(json!({"outcome": {"outcome": "skipped"}})),
                    _ => responder.respond_with_error(Error::method_not_found()),
                },
                on_receive_request!(),
            )
            .connect_with(Lines::new(outgoing, incoming), async |connection: ConnectionTo<Agent>| {
                let _ = connected.send(connection.clone());
                connection.incoming_closed().await;
                Ok(())
            })
            .await
    }

    /// An update of an unknown kind still shows that the harness is alive.
    async fn hear(&self, update: &Value) {
        if self.turn.lock().is_none() {
            return self.stirred.notify_one();
        }
        let happening = match (update["sessionUpdate"].as_str(), update["content"]["text"].as_str()) {
            (Some("agent_message_chunk"), Some(text)) => Some(Happening::Text(text.into())),
            (Some("tool_call" | "tool_call_update"), _) => self.absorb(update).map(Happening::OwnCall),
            _ => None,
        };
        if let Some(usage) = Spent::of(&update["_meta"]["usage"]) {
            let _ = self.happenings.send(Happening::Spent(usage)).await;
        }
        let _ = self.happenings.send(happening.unwrap_or(Happening::Alive)).await;
    }

    fn absorb(&self, update: &Value) -> Option<OwnCall> {
        let mut turn = self.turn.lock();
        let id = update["toolCallId"].as_str()?;
        let call = turn.as_mut()?.entry(id.into()).or_default();
        // The call's end has already been reported, so later updates are not.
        let had_ended = call.has_succeeded().is_some() && update["sessionUpdate"] == "tool_call_update";
        call.absorb(update);
        if had_ended { None } else { Some(call.clone()) }
    }

    async fn ask(
        &self,
        request: RequestPermissionRequest,
        responder: Responder<RequestPermissionResponse, V1>,
    ) -> Result<(), Error> {
        let Some(call) = self.absorb(&json!(request.tool_call)) else {
            return responder.respond(choice(&request, false));
        };
        if call.is_gateways() {
            let _ = self.happenings.send(Happening::OwnCall(call)).await;
            return responder.respond(choice(&request, true));
        }
        if !request.options.iter().any(allows_once) {
            let _ = self.happenings.send(Happening::Unanswerable(call)).await;
            return responder.respond(choice(&request, false));
        }
        let (answer, answered) = oneshot::channel::<Answer>();
        let withdrawn = responder.cancellation();
        let tool = call.kind().to_string();
        let arguments = call.arguments();
        let asked_at = Instant::now();
        let asked = Request { tool, arguments, own_call: Some(call), asked_at, answer };
        let _ = self.happenings.send(Happening::Request(asked)).await;
        // The protocol's loop waits for its handlers, and a person may take days.
        tokio::spawn(async move {
            tokio::select! {
                answer = answered => responder.respond(choice(&request, answer.is_ok_and(|answer| !answer.is_error))),
                () = withdrawn.cancelled() => responder.respond_with_error(Error::request_cancelled()),
            }
        });
        Ok(())
    }
}

/// Codex also marks as `AllowOnce` an option that widens its sandbox for the rest of the turn. Later commands would
/// then run without asking.
fn allows_once(option: &PermissionOption) -> bool {
    option.kind == PermissionOptionKind::AllowOnce
        && !option.option_id.to_string().starts_with("allow_permissions_turn")
}

/// Never selects an "always" option, because the harness would stop asking.
fn choice(request: &RequestPermissionRequest, allows: bool) -> RequestPermissionResponse {
    let fits = |option: &&PermissionOption| {
        if allows { allows_once(option) } else { option.kind == PermissionOptionKind::RejectOnce }
    };
    RequestPermissionResponse::new(match request.options.iter().find(fits) {
        Some(option) => RequestPermissionOutcome::Selected(SelectedPermissionOutcome::new(option.option_id.clone())),
        None => RequestPermissionOutcome::Cancelled,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_permission_for_a_whole_turn_is_not_one_for_once() {
        let allows = |id: &str| {
            let option = json!({"optionId": id, "name": "Yes", "kind": "allow_once"});
            allows_once(&serde_json::from_value(option).unwrap())
        };
        assert!(allows("allow_once"));
        assert!(!allows("allow_permissions_turn"));
        assert!(!allows("allow_permissions_turn_strict_auto_review"));
    }
}
