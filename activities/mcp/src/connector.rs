//! What a session is made over, and outlasts a failed handshake: credentials, limits, and what the server has printed.

use std::{sync::Arc, time::Duration};

use abide_dispatch::ConnectError;
use abide_documents::Grant;
use abide_proto::id::Digest;
use tokio::time::{Instant, sleep};

use crate::{
    Server,
    http::Http,
    listener::{Listener, Underway},
    output::Output,
    rate_limit::Meter,
    server::Endpoint,
};

const REPORT_EVERY: Duration = Duration::from_secs(5);
const LONGEST_REASON: usize = 500;

#[derive(Clone)]
pub(crate) struct Line {
    pub server: Server,
    pub http: Option<Http>,
    pub listener: Listener,
    pub meter: Meter,
    pub output: Output,
}

impl Line {
    /// Does work that sends no call, and does it again if a new token may help.
    pub async fn with_credentials<T, Work>(&self, work: impl Fn(Digest) -> Work) -> Result<T, ConnectError>
    where
        Work: Future<Output = Result<T, String>>,
    {
        let (Endpoint::Http(site), Some(http)) = (&self.server.endpoint, &self.http) else {
            return work(self.server.authority_as(None)).await.map_err(ConnectError::Down);
        };
        let mut renewed = false;
        loop {
            // A bare 401, from a server that nobody has connected with OAuth, is about some other key.
            let refusal = http.take_refusal().filter(|refusal| {
                refusal.challenge.is_some()
                    || refusal.token.is_some()
                    || site.keyring.as_ref().is_some_and(|keyring| keyring.declared)
            });
            let token = match &site.keyring {
                Some(keyring) => keyring.token(refusal).await?,
                None => None,
            };
            if let Some(token) = token.as_ref().filter(|token| !self.listener.mask().covers(&token.secret)) {
                let mask = self.listener.mask().with("OAUTH_TOKEN", &token.secret);
                *self.listener.mask.lock() = Arc::new(mask);
            }
            http.authorize(site, token.as_ref().map(|token| token.secret.clone())).map_err(ConnectError::Down)?;
            let outcome = work(self.server.authority_as(token.as_ref().map(|token| token.identity.as_str()))).await;
            match site.keyring.as_ref().filter(|_| outcome.is_err() && http.was_refused()) {
                Some(_) if !renewed => renewed = true,
                Some(keyring) if token.is_some() && keyring.auth.grant == Grant::AuthorizationCode => {
                    let version =
                        keyring.stored().await.map_err(|error| ConnectError::Down(error.to_string()))?.version;
                    return Err(keyring.login_needed("refuses the token of its login", version));
                }
                _ => return outcome.map_err(ConnectError::Down),
            }
        }
    }

    /// Returns once the call has been silent for too long. Progress starts that time anew, and a question stops it.
    pub async fn silence(&self, mut underway: Underway<'_>, tool: &str) {
        let (mut questions, mut next_report) =
            (self.listener.questions.subscribe(), Instant::now() + Duration::from_secs(1));
        loop {
            let asking = questions.borrow_and_update().open > 0;
            tokio::select! {
                () = sleep(self.server.call_timeout), if !asking => return,
                () = async { drop(questions.wait_for(|questions| (questions.open > 0) != asking).await) } => {}
                Ok(()) = underway.progress.changed() => {
                    if Instant::now() >= next_report {
                        next_report = Instant::now() + REPORT_EVERY;
                        self.listener.report(tool, &underway.progress.borrow());
                    }
                }
            }
        }
    }

    /// Fit to be stored and shown.
    pub async fn explain(&self, why: &str, with_output: bool) -> String {
        let output = if with_output { self.output.last_lines().await } else { String::new() };
        self.listener.mask().excerpt(why, LONGEST_REASON) + &output
    }
}
