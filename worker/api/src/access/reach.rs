//! The calls that are open to end users, and to tokens that are limited to agents. Any other call is refused to them.
//!
//! A row names the field that says what the call is about. That is looked up among what the token reaches, and replaced by
//! the whole id. A handler that lists things narrows its list by [`Bearer::reach`].

use std::any::Any;

use abide_api::*;
use abide_store::{Findable, Store};
use tonic::Status;

use crate::{bearer::Bearer, status};

#[derive(Clone, Copy, PartialEq)]
enum OpenTo {
    /// The call is open to staff whose tokens are limited to agents.
    LimitedStaff,
    /// It is open to end users too. Its handler shows them only what `end_user_view.rs` allows.
    EndUsers,
}

struct Opening<'a> {
    open_to: OpenTo,
    ids: Vec<(Findable, Option<&'a mut String>)>,
}

macro_rules! openings {
    ($($request:ident: $open_to:ident $(, |$it:ident| [$($what:ident: $id:expr),+])?;)*) => {
        fn opening(request: &mut (dyn Any + Send)) -> Option<Opening<'_>> {
            $(if request.is::<$request>() {
                $(let $it = request.downcast_mut::<$request>()?;)?
                return Some(Opening { open_to: OpenTo::$open_to, ids: vec![$($((Findable::$what, $id.into())),+)?] });
            })*
            None
        }
    };
}

openings! {
    GetStatusRequest: EndUsers;
    ListVariablesRequest: EndUsers;
    ListRunsRequest: EndUsers, |it| [Session: it.session.as_mut()];
    FindSessionRequest: EndUsers;
    ListSessionsRequest: EndUsers;
    GetSessionRequest: EndUsers, |it| [Session: &mut it.session];
    ListMessagesRequest: EndUsers, |it| [Session: &mut it.session];
    StartRunRequest: EndUsers, |it| [Session: it.session.as_mut(), Run: it.fork.as_mut().map(|fork| &mut fork.run)];
    GetRunRequest: EndUsers, |it| [Run: &mut it.run];
    GetTreeRequest: EndUsers, |it| [Run: &mut it.run];
    WatchRunRequest: EndUsers, |it| [Run: &mut it.run];
    ControlRunRequest: EndUsers, |it| [Run: &mut it.run];
    DecideRequest: EndUsers, |it| [Approval: &mut it.approval];
    GetQuestionRequest: EndUsers, |it| [Question: &mut it.question];
    AnswerRequest: EndUsers, |it| [Question: &mut it.question];
    BeginRequestedLoginRequest: EndUsers, |it| [Question: &mut it.question];
    ListLoginsRequest: EndUsers;
    DeleteLoginRequest: EndUsers;

    GetResourcesRequest: LimitedStaff;
    ListInboxRequest: LimitedStaff;
    TestAgentRequest: LimitedStaff;
    CreateEndUserTokenRequest: LimitedStaff;
    GetGraphRequest: LimitedStaff, |it| [Run: &mut it.run];
    GetArtifactRequest: LimitedStaff, |it| [Run: &mut it.run];
    GetHistoryRequest: LimitedStaff, |it| [Run: &mut it.run];
    GetReviewRequest: LimitedStaff, |it| [Run: &mut it.run];
    GetPatchRequest: LimitedStaff, |it| [Run: &mut it.run];
    DecideReviewRequest: LimitedStaff, |it| [Run: &mut it.run];
    RecordRunRequest: LimitedStaff, |it| [Run: &mut it.run];
    RecoverRunRequest: LimitedStaff, |it| [Run: &mut it.run];
    SendEventRequest: LimitedStaff, |it| [Run: &mut it.run];
    GetRunTokenRequest: LimitedStaff, |it| [Run: &mut it.run];
    ResolveOperationRequest: LimitedStaff, |it| [Operation: &mut it.operation];
    CreateSignInRequest: LimitedStaff, |it| [Run: it.run.as_mut()];
    RedeemSignInRequest: LimitedStaff;
    GetSignInRequest: LimitedStaff;
    EndSignInRequest: LimitedStaff;
}

/// Refuses a call that is not open to the token, and answers for an id out of its reach as for one that does not exist.
pub(super) async fn confine(
    store: &Store,
    bearer: &Bearer,
    org: &str,
    rpc: &str,
    request: &mut (dyn Any + Send),
) -> Result<(), Status> {
    let reach = bearer.reach();
    if !reach.is_limited() {
        return Ok(());
    }
    let is_end_user = bearer.end_user().is_some();
    let whom = if is_end_user { "end users" } else { "a token that is limited to agents" };
    let refusal = || Status::permission_denied(format!("{rpc} is not open to {whom}"));
    let Opening { open_to, ids } = opening(request).ok_or_else(refusal)?;
    for (what, id) in ids {
        if let Some(id) = id {
            *id = store.find_within(org, &reach, what, id).await.map_err(status)?;
        }
    }
    if is_end_user && open_to != OpenTo::EndUsers {
        return Err(refusal());
    }
    Ok(())
}
