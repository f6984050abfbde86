//! Signs browsers in to the console.

use abide_api::{CreateSignInRequest, GetSignInResponse, RedeemSignInResponse};
use abide_proto::access::Permission;
use abide_store::{SIGN_IN_LIFETIME, SignIn};
use tonic::Status;

use super::{Api, Result};

/// A sign-in gets at most these, since the console has no use for others.
const CONSOLE_PERMISSIONS: [Permission; 6] = [
    Permission::Forget,
    Permission::Read,
    Permission::Run,
    Permission::ControlOthers,
    Permission::Approve,
    Permission::Channel,
];

impl Api {
    pub(super) async fn sign_in_link(&self, CreateSignInRequest { org, run }: CreateSignInRequest) -> Result<String> {
        if self.bearer.sign_in.is_some() {
            return Err(Status::permission_denied("one sign-in cannot make another; run `abide console`").into());
        }
        let run = match run {
            Some(run) => Some(self.store.find_run(&org, &run).await?),
            None => None,
        };
        let address = self.worker.console_address().ok_or(Status::failed_precondition(
            "this worker serves no console; in cloud mode that needs `listen` and `url` under `[console]` in its config.toml",
        ))?;
        let sign_in = SignIn {
            id: uuid::Uuid::new_v4().to_string(),
            org,
            person: self.bearer.name.clone(),
            token: self.bearer.token().unwrap_or_default().into(),
            permissions: CONSOLE_PERMISSIONS.into_iter().filter(|permission| self.bearer.may(*permission)).collect(),
        };
        Ok(abide_api::sign_in_link(&address, &self.store.create_sign_in(&sign_in).await?, run))
    }

    pub(super) async fn redeem(&self) -> Result<RedeemSignInResponse> {
        let key = self.store.redeem_sign_in(&self.own_sign_in().id).await?;
        let key = key.ok_or(Status::unauthenticated("this link has been used"))?;
        Ok(RedeemSignInResponse { key, lifetime_seconds: SIGN_IN_LIFETIME.as_secs() })
    }

    pub(super) fn describe_sign_in(&self) -> GetSignInResponse {
        let SignIn { person, org, permissions, .. } = self.own_sign_in().clone();
        GetSignInResponse { person, org, permissions: permissions.iter().map(ToString::to_string).collect() }
    }

    pub(super) async fn sign_out(&self) -> Result<()> {
        Ok(self.store.end_sign_in(&self.own_sign_in().id).await?)
    }

    fn own_sign_in(&self) -> &SignIn {
        &self.bearer.sign_in.as_ref().expect("the gate lets nobody else through").0
    }
}
