//! The state that all routes share: the gRPC service, and the counts of what each token uses.

use std::sync::Arc;

use abide_api::{
    MAX_MESSAGE_BYTES, WatchRunRequest, WatchRunResponse,
    abide_service_server::{AbideService, AbideServiceServer},
};
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::BoxStream};
use tonic::{Request, Status, service::Routes};

use crate::limits::{Limiter, TokenLimits};

type WatchRunResult = Result<BoxStream<'static, Result<WatchRunResponse, Status>>, Status>;
type WatchRun = dyn Fn(Request<WatchRunRequest>) -> BoxFuture<'static, WatchRunResult> + Send + Sync;

#[derive(Clone)]
pub struct Gateway {
    pub(crate) service: Routes,
    /// This calls the same service without gRPC's encoding, whose two buffers would stay as large as the longest
    /// backlog of events for as long as a stream is open.
    pub(crate) watch_run: Arc<WatchRun>,
    pub(crate) limiter: Arc<Limiter>,
}

impl Gateway {
    pub fn new(service: impl AbideService, limits: TokenLimits) -> Self {
        let service = Arc::new(service);
        let server = AbideServiceServer::from_arc(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let watch_run = move |request: Request<WatchRunRequest>| {
            let service = service.clone();
            async move { service.watch_run(request).await.map(|response| response.into_inner().boxed()) }.boxed()
        };
        Self { service: Routes::new(server), watch_run: Arc::new(watch_run), limiter: Limiter::new(limits) }
    }
}
