//! Who may do what through the API, and what has been done.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray, VariantNames};

use crate::{placeholders::Values, run_limits::SpendingCap};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantArray,
    VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Permission {
    Read,
    Run,
    /// Extends `run` to the runs of other people, and to schedules.
    ControlOthers,
    Approve,
    Apply,
    /// Lets a caller say on whose behalf a run acts.
    Channel,
    /// Lets a product's backend make tokens for its end users.
    EndUsers,
    /// Lets a caller erase a customer.
    Forget,
    ReservedLabels,
    Admin,
}

impl Permission {
    /// Nobody can follow a run, or decide on a call, without seeing it.
    pub fn includes(self, other: Self) -> bool {
        self == other || self == Self::Admin || (other == Self::Read && matches!(self, Self::Run | Self::Approve))
    }
}

/// An API token, without its secret. This is also the shape of `--json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub id: String,
    pub org: String,
    pub person: String,
    pub email: Option<String>,
    pub permissions: BTreeSet<Permission>,
    pub groups: BTreeSet<String>,
    /// The agents and workflows that it reaches. If it is empty, it reaches all.
    pub agents: BTreeSet<String>,
    /// Staff may use only these, or any if it is empty. An end user's runs get these.
    pub environments: Vec<String>,
    /// Whether `person` is the id of an end user.
    pub end_user: bool,
    /// What an end user's new sessions get.
    pub metadata: Values,
    /// It caps what all of an end user's runs spend, whichever token has started them.
    pub budget: Option<SpendingCap>,
    pub created_by: String,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    pub revoked_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AuditEntry {
    pub seq: u64,
    pub at: Timestamp,
    pub who: String,
    /// This is `None` for the token that abide keeps in its home folder.
    pub token: Option<String>,
    /// The name of the RPC.
    pub action: String,
    pub subject: String,
    /// `done`, `denied` or `failed`. None if the worker stopped before it could say.
    pub outcome: Option<String>,
}

/// What `abide gc` has removed, or would.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GarbageReport {
    pub runs: u64,
    pub contents: u64,
    pub bytes: u64,
    /// The unused blobs whose grace period is not over.
    pub set_aside: u64,
    /// Old runs that are kept, since an `abide.Run` workflow may still have to read a run of their session.
    #[serde(default)]
    pub awaited: u64,
    /// Why Temporal did not say whether such a workflow is open. Each then counts as open.
    pub temporal_error: Option<String>,
}
