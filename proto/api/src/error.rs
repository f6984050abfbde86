//! The errors of calls. Each has a stable code, which travels in the details of its gRPC status.

use abide_proto::peer_error::{PeerError, PeerErrorCode};
use heck::ToShoutySnakeCase;
use prost::Message;
use prost_types::Any;
use tonic::{Code, Status};

use crate::Error;

/// The details repeat the status's message twice, and clients refuse over 16 KiB of trailers. So they repeat only this
/// much of a long message.
const MAX_REPEATED_BYTES: usize = 1000;

impl Error {
    /// Returns a status's code and its whole message. Without details, the code is the name of the gRPC code.
    pub fn of(status: &Status) -> Self {
        let code = match Self::in_details(status) {
            Some(error) => error.code,
            None => format!("{:?}", status.code()).to_shouty_snake_case(),
        };
        Self { code, message: status.message().to_owned() }
    }

    fn in_details(status: &Status) -> Option<Self> {
        let details = tonic_types::Status::decode(status.details()).ok()?.details;
        details.iter().find_map(|detail| detail.to_msg().ok())
    }
}

/// Gives a status a code that says more than its gRPC code does. `docs/errors.md` lists the codes.
pub fn with_code(status: Status, code: impl Into<String>) -> Status {
    let message = status.message();
    let repeated = &message[..message.floor_char_boundary(MAX_REPEATED_BYTES)];
    let error = Error { code: code.into(), message: repeated.into() };
    let details = tonic_types::Status {
        code: status.code().into(),
        message: repeated.into(),
        details: vec![Any::from_msg(&error).expect("a vector has room for any message")],
    };
    Status::with_details_and_metadata(status.code(), message, details.encode_to_vec().into(), status.metadata().clone())
}

/// Makes sure that a status has an [`Error`] in its details.
pub fn with_details(status: Status) -> Status {
    if Error::in_details(&status).is_some() {
        return status;
    }
    let code = Error::of(&status).code;
    with_code(status, code)
}

/// Whether the status came from the transport, or from a worker that says to try again.
pub fn is_lost_connection(status: &Status) -> bool {
    let from_transport = std::error::Error::source(status).is_some();
    from_transport || matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled)
}

pub fn status_of_peer_error(error: PeerError) -> Status {
    with_code(Status::failed_precondition(error.message), error.code.to_string().to_uppercase())
}

pub fn peer_error(status: Status) -> PeerError {
    let code = Error::of(&status).code.to_lowercase().parse().unwrap_or(match status.code() {
        _ if is_lost_connection(&status) => PeerErrorCode::Unavailable,
        Code::Aborted => PeerErrorCode::Unavailable,
        Code::InvalidArgument => PeerErrorCode::InvalidArguments,
        _ => PeerErrorCode::Refused,
    });
    code.because(status.message())
}
