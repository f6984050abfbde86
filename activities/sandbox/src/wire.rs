//! The JSON inside `sandbox.proto`.

use abide_api::to_json;
use abide_executor::Launch;
use abide_proto::{
    failure::{Code, Failure},
    id::{Digest, RunId},
};
use abide_workspace::{Brief, Error, Job};
use abide_workspace_storage::JournalRequest;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// Of files and of a process's streams.
pub(crate) const PIECE_BYTES: usize = 256 << 10;

/// A run, and the number of its life.
pub(crate) type Life = (RunId, u32);

#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    /// Does nothing if that life's workspace is open.
    Open {
        life: Life,
        brief: Box<Brief>,
        secrets: Vec<(String, String)>,
    },
    Job(Life, Job),
    Spawn(Launch),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Keeping {
    Known(Vec<Digest>),
    /// The request's own blobs.
    Put,
    Enter(RunId, JournalRequest),
}

/// An error, as far as the other side has to tell it from others.
#[derive(Serialize, Deserialize)]
enum Fault {
    Failed(Failure),
    Refused(String),
    RefusedByStore(String),
    Stopped,
    Fenced,
    Corrupt(String),
    Unreachable(String),
}

pub(crate) fn encode(result: Result<impl Serialize, impl Into<Error>>) -> String {
    use abide_store::Error::*;
    to_json(&result.map_err(|error| match error.into() {
        Error::Failed(failure) => Fault::Failed(failure),
        Error::Refused(why) => Fault::Refused(why),
        Error::Store(Refused(why) | NotFound(why)) => Fault::RefusedByStore(why),
        Error::Store(Stopped) => Fault::Stopped,
        Error::Store(Fenced) => Fault::Fenced,
        Error::Store(Corrupt(what)) => Fault::Corrupt(what),
        Error::Store(other) => Fault::Unreachable(other.to_string()),
    }))
}

pub(crate) fn decode<T: DeserializeOwned>(json: &str) -> Result<T, Error> {
    use abide_store::Error::*;
    serde_json::from_str::<Result<T, Fault>>(json).map_err(|_| other_version())?.map_err(|fault| match fault {
        Fault::Failed(failure) => failure.into(),
        Fault::Refused(why) => Error::Refused(why),
        Fault::RefusedByStore(why) => Refused(why).into(),
        Fault::Stopped => Stopped.into(),
        Fault::Fenced => Fenced.into(),
        Fault::Corrupt(what) => Corrupt(what).into(),
        Fault::Unreachable(why) => Unreachable(why).into(),
    })
}

pub(crate) fn other_version() -> Error {
    Code::SandboxUnavailable
        .because("the sandbox and its worker do not understand each other; give `sandbox.image` the worker's version")
        .into()
}
