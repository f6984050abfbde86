//! The one handler of all routes: it calls the route's RPC, and writes what that returns.

use abide_api::{MAX_MESSAGE_BYTES, WatchRunResponse, watch_run_response::Update};
use axum::{
    Json,
    body::Body,
    extract::{RawPathParams, Request, rejection::RawPathParamsRejection},
    http::header::{CONTENT_DISPOSITION, CONTENT_TYPE},
    response::{IntoResponse, Response, sse::Event},
    routing::{MethodFilter, MethodRouter, on},
};
use bytes::{Buf, BufMut, Bytes};
use futures::{Stream, StreamExt};
use prost::Message;
use prost_reflect::DynamicMessage;
use serde_json::Value;
use tonic::{
    Status,
    client::Grpc,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};

use crate::{
    client::{ApiClient, holding},
    error::ApiError,
    events::{ending_at_error, event_stream},
    gateway::Gateway,
    request::{HttpRequest, to_message},
    routes::{ResponseForm, Route},
};

type PathParameters = Result<RawPathParams, RawPathParamsRejection>;

pub fn handler(route: &'static Route) -> MethodRouter<Gateway> {
    let method = MethodFilter::try_from(route.method.clone()).expect("a route has a common method");
    on(method, move |client: ApiClient, path: PathParameters, request: Request| async move {
        let message = read_request(route, &client, path, request).await?;
        respond(route, &client, message).await
    })
}

async fn read_request(
    route: &Route,
    client: &ApiClient,
    path: PathParameters,
    request: Request,
) -> Result<DynamicMessage, ApiError> {
    let path = path.map_err(|rejection| ApiError::invalid(rejection.body_text()))?;
    let (head, body) = request.into_parts();
    let body = client.read_body(body).await?;
    let request = HttpRequest {
        path_parameters: path.iter().map(|(name, value)| (name.into(), value.into())).collect(),
        query: head.uri.query().unwrap_or_default(),
        headers: &head.headers,
        body: &body,
    };
    to_message(route, &request)
}

async fn respond(route: &'static Route, client: &ApiClient, request: DynamicMessage) -> Result<Response, ApiError> {
    match route.response_form() {
        ResponseForm::Json => {
            let response = call(route, client, request).await?.next().await;
            let mut json = to_json(&response.ok_or_else(|| Status::internal("the call has returned nothing"))??)?;
            if let Some(field) = &route.response_field {
                json = json[field.name()].take();
            }
            Ok(Json(json).into_response())
        }
        ResponseForm::Bytes => {
            let responses = holding(client.reserve_stream()?, call(route, client, request).await?);
            let pieces = responses.map(|response| response.map(|response| bytes_of(route, &response)));
            let headers = [(CONTENT_TYPE, "application/octet-stream"), (CONTENT_DISPOSITION, "attachment")];
            Ok((headers, Body::from_stream(pieces)).into_response())
        }
        ResponseForm::EventStream => {
            let responses = holding(client.reserve_stream()?, call(route, client, request).await?);
            Ok(event_stream(ending_at_error(responses.map(|response| to_event(&response?)))))
        }
        ResponseForm::RunEventStream => {
            let updates = client.watch_run(request.transcode_to().map_err(internal)?).await?;
            Ok(event_stream(ending_at_error(updates.map(|update| to_run_event(route, &update?)))))
        }
    }
}

/// To gRPC, an answer of one message is a stream like any other.
async fn call(
    route: &'static Route,
    client: &ApiClient,
    request: DynamicMessage,
) -> Result<impl Stream<Item = Result<DynamicMessage, Status>> + Unpin + use<>, Status> {
    let path = format!("/{}/{}", route.rpc.parent_service().full_name(), route.rpc.name());
    let mut grpc = Grpc::new(client.transport()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    grpc.ready().await.map_err(internal)?;
    let request = tonic::Request::new(request.encode_to_vec());
    let responses = grpc.server_streaming(request, path.parse().map_err(internal)?, EncodedMessages).await?;
    Ok(responses.into_inner().map(|encoded| DynamicMessage::decode(route.rpc.output(), encoded?).map_err(internal)))
}

fn bytes_of(route: &Route, response: &DynamicMessage) -> Bytes {
    let field = route.response_field.as_ref().expect("a route that answers with bytes names their field");
    response.get_field(field).as_bytes().cloned().unwrap_or_default()
}

fn to_json(message: &DynamicMessage) -> Result<Value, Status> {
    abide_api::json::to_value(message).map_err(internal)
}

/// The event is named after the member of the message's `oneof`, if it has one.
fn to_event(message: &DynamicMessage) -> Result<Event, Status> {
    let mut event = Event::default();
    let is_member =
        |field: &prost_reflect::FieldDescriptor| field.containing_oneof().is_some_and(|of| !of.is_synthetic());
    if let Some((member, _)) = message.fields().find(|(field, _)| is_member(field)) {
        event = event.event(member.name());
    }
    Ok(event.data(to_json(message)?.to_string()))
}

fn to_run_event(route: &Route, response: &WatchRunResponse) -> Result<Event, Status> {
    let mut message = DynamicMessage::new(route.rpc.output());
    message.transcode_from(response).map_err(internal)?;
    let event = to_event(&message)?;
    match &response.update {
        Some(Update::Event(stored)) => Ok(event.id(stored.seq.to_string())),
        _ => Ok(event),
    }
}

fn internal(error: impl ToString) -> Status {
    Status::internal(error.to_string())
}

/// A codec for messages that are encoded already, since their types are known only at run time.
struct EncodedMessages;

impl Codec for EncodedMessages {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for EncodedMessages {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for EncodedMessages {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
