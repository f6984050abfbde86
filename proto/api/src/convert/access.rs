//! The conversions of tokens, the audit log, and the upkeep of the store.

use abide_proto::{access, run_limits::SpendingCap};

use super::{Convert, Result, field};
use crate as api;

message!(access::Token => api::Token {
    id, org, person, email, permissions, groups, agents, environments, end_user, metadata, budget, created_by,
    created_at, expires_at, revoked_at,
});
message!(access::AuditEntry => api::AuditEntry { seq, at, who, token, action, subject, outcome });
message!(access::GarbageReport => api::GarbageReport { runs, contents, bytes, set_aside, awaited, temporal_error });

impl Convert<api::SpendingCap> for SpendingCap {
    fn into_api(self) -> api::SpendingCap {
        let Self { period, max_cost_micros, max_total_tokens } = self;
        api::SpendingCap { period: period.into_api(), max_cost_micros, max_total_tokens }
    }

    fn from_api(cap: api::SpendingCap) -> Result<Self> {
        let api::SpendingCap { period, max_cost_micros, max_total_tokens } = cap;
        let period = if period.is_empty() { Default::default() } else { field("period", period)? };
        Ok(Self { period, max_cost_micros, max_total_tokens })
    }
}

standard_conversions!(SpendingCap => api::SpendingCap);
