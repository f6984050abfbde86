//! The gRPC API: its generated types, their conversions, paging, errors, and the mapping to JSON.

mod convert;
mod erasure;
mod error;
pub mod json;
mod paging;
mod spending;
#[cfg(test)]
mod tests;

use abide_proto::id::RunId;
use tonic::{Request, Status};

#[allow(clippy::large_enum_variant, reason = "generated")]
mod generated {
    tonic::include_proto!("abide.v1");
}
pub use convert::{Convert, UnknownApiValue};
pub use error::{is_lost_connection, peer_error, status_of_peer_error, with_code, with_details};
pub use generated::*;
pub use paging::{MAX_PAGE_SIZE, Page, all_pages, cursor_after};
pub use spending::{MAX_SPENDING_ROWS, whole_report};

/// The file descriptors, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The largest message in either direction. One tool result can fill half of it.
pub const MAX_MESSAGE_BYTES: usize = 128 << 20;

/// Makes the link that `CreateSignIn` returns, and that the console's page `/sign-in` reads.
pub fn sign_in_link(address: &str, code: &str, run: Option<RunId>) -> String {
    format!("{address}/sign-in?code={code}{}", run.map(|run| format!("&run={run}")).unwrap_or_default())
}

/// Adds a token to each call.
#[derive(Clone)]
pub struct Bearer(tonic::metadata::AsciiMetadataValue);

impl Bearer {
    /// This returns `None` for characters that no token has.
    pub fn new(token: &str) -> Option<Self> {
        format!("Bearer {}", token.trim()).parse().ok().map(Self)
    }
}

impl tonic::service::Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}

/// Serialises a value that is known to have a JSON form.
pub fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("what crosses the API serialises")
}

/// Converts each message of a list.
pub fn convert_all<Domain: Convert<Api>, Api>(messages: Vec<Api>) -> Result<Vec<Domain>, UnknownApiValue> {
    Convert::from_api(messages)
}
