//! Answers one request of a peer, as far as that peer may reach.

use abide_peers::{Awaited, MAX_MESSAGE_BYTES, PeerErrorCode, PeerRequest, PeerSnapshot, check_text, session_of};
use abide_proto::{id::RunId, placeholders::Values, run::Run};
use abide_store::{Error, PeerAction, PeerActor, Result, SessionInfo, Store};
use serde_json::{Value, json};

use super::{client::PeerClient, pages};
use crate::ToolContext;

pub(super) struct PeerRequestHandler<'a> {
    pub store: &'a Store,
    pub provider_settings: &'a Values,
    pub actor: PeerActor<'a>,
    pub access: PeerAccess<'a>,
}

/// Who the peer is, which decides the sessions that it may read and control.
#[derive(Clone, Copy)]
pub(super) enum PeerAccess<'a> {
    /// Its token's permissions have been checked.
    Client(&'a PeerClient),
    /// It reads and controls only the sessions that act for its own caller.
    Agent(&'a ToolContext<'a>),
}

impl PeerRequestHandler<'_> {
    /// Returns the answer. If more is to come, it also returns what the peer could wait for.
    pub async fn answer(&self, ask: PeerRequest) -> Result<(Value, Option<Awaited>)> {
        let store = self.store;
        let PeerActor { org, peer: me, .. } = self.actor;
        let complete = |answer| Ok((answer, None));
        let action = match ask {
            PeerRequest::Address { name } => return complete(self.address(&name).await?.into()),
            PeerRequest::News => return complete(json!(self.snapshot().await?)),
            PeerRequest::PeersList => {
                let news = self.snapshot().await?;
                let peers = news.peers.values().map(|peer| {
                    let mut shown = json!(peer);
                    shown["blockage"] = json!(news.blockages.get(&peer.peer));
                    shown
                });
                return complete(json!({"you": me, "peers": peers.collect::<Value>()}));
            }
            PeerRequest::InboxRead { again } => return self.read_inbox(again).await,
            PeerRequest::Journal { negotiation } => {
                return complete(json!(store.journal(org, me, &negotiation).await?));
            }
            PeerRequest::NegotiationRead { negotiation: None, .. } => {
                return complete(json!({"negotiations": store.negotiations(org, me).await?}));
            }
            PeerRequest::NegotiationRead { negotiation: Some(id), after } => {
                let negotiation = store.journal(org, me, &id).await?.verify()?;
                let after = after as u32;
                let is_quiet = negotiation.settled.is_none() && negotiation.length() <= after;
                return Ok((
                    negotiation.shown(after),
                    is_quiet.then_some(Awaited::Entry { negotiation: negotiation.id, after }),
                ));
            }
            PeerRequest::SessionWait { session, until_ended } => {
                let session = self.session(&session).await?;
                let run = store.run(session.run).await?;
                return Ok((json!({"name": session.name, "run": run}), awaited(&run, until_ended)));
            }
            PeerRequest::SessionEvents { session, page } => {
                return complete(pages::of_session(store, self.session(&session).await?.id, page).await?);
            }
            PeerRequest::RunRead { run, until_ended, page } => {
                // Its state is read first, so that the events which led to it are there.
                let mut run = store.run(self.hide_cause(store.find_run(org, &run).await)?).await?;
                self.session(&run.session.to_string()).await?;
                let mut answer = pages::of_run(store, run.id, page).await?;
                let is_last_page = answer["more"] == false;
                let awaited = if is_last_page { awaited(&run, until_ended) } else { None };
                // The output may be long, so only the last page has it.
                if !is_last_page {
                    run.output = None;
                }
                answer["run"] = json!(run);
                return Ok((answer, awaited));
            }
            PeerRequest::Send { message } => {
                self.check_recipient(&message.content.to).await?;
                PeerAction::Send(message)
            }
            PeerRequest::Append { entry } => PeerAction::Append(entry),
            PeerRequest::BlockageRaise { notice } => PeerAction::Block(Some(notice)),
            PeerRequest::BlockageResolve => PeerAction::Block(None),
            PeerRequest::SessionSteer { session, message } => {
                self.steering(self.session(&session).await?, message).await?
            }
            PeerRequest::SessionPause { session } => PeerAction::Pause(self.run_to_control(&session).await?),
            PeerRequest::SessionResume { session } => PeerAction::Resume(self.run_to_control(&session).await?),
            PeerRequest::SessionRename { session: Some(session), name } => {
                let session = self.session(&session).await?;
                self.require_control(&session, "renaming").await?;
                PeerAction::Rename(session.id, name)
            }
            PeerRequest::SessionRename { session: None, name } => PeerAction::Rename(
                session_of(me).ok_or(PeerErrorCode::InvalidArguments.because("a client has to give `session`"))?,
                name,
            ),
        };
        complete(store.perform_peer_action(&self.actor, action).await?)
    }

    async fn read_inbox(&self, again: bool) -> Result<(Value, Option<Awaited>)> {
        let store = self.store;
        loop {
            let mut mail = store.mail(self.actor.org, self.actor.peer, again).await?;
            if let PeerAccess::Agent(context) = self.access {
                mail = mail.into_iter().map(|message| message.masked(context.mask)).collect();
            }
            if again || mail.is_empty() {
                return Ok((abide_peers::inbox(mail), (!again).then_some(Awaited::Message)));
            }
            match store.perform_peer_action(&self.actor, PeerAction::Read(mail)).await {
                Err(Error::Peer(error)) if error.code == PeerErrorCode::Stale => {}
                answer => return Ok((answer?, None)),
            }
        }
    }

    async fn session(&self, name: &str) -> Result<SessionInfo> {
        let store = self.store;
        let session = self.hide_cause(store.session_named(self.actor.org, self.actor.peer, name).await)?;
        if matches!(self.access, PeerAccess::Agent(_)) && !self.acts_for_same_caller(&session).await? {
            let why = "that session acts for somebody else; you can only send it a message";
            return self.hide_cause(Err(Error::Refused(why.into())));
        }
        Ok(session)
    }

    /// An end user's agent knows only of the sessions that act for that end user, since it may tell them whatever it learns.
    fn acts_for_end_user(&self) -> bool {
        matches!(self.access, PeerAccess::Agent(own) if own.caller.end_user().is_some())
    }

    /// Keeps a failed search from telling an end user's agent of other people's sessions.
    fn hide_cause<T>(&self, found: Result<T>) -> Result<T> {
        match found {
            Err(Error::NotFound(_) | Error::Refused(_)) if self.acts_for_end_user() => Err(no_own_session()),
            found => found,
        }
    }

    async fn knows_of(&self, address: &str) -> Result<bool> {
        if !self.acts_for_end_user() {
            return Ok(true);
        }
        let Some(session) = session_of(address) else { return Ok(false) };
        self.acts_for_same_caller(&self.store.session(session).await?).await
    }

    /// An agent's messages and negotiations get their addresses from here.
    async fn address(&self, name: &str) -> Result<String> {
        let address = self.hide_cause(self.store.address(self.actor.org, self.actor.peer, name).await)?;
        if self.knows_of(&address).await? { Ok(address) } else { Err(no_own_session()) }
    }

    async fn snapshot(&self) -> Result<PeerSnapshot> {
        let mut snapshot = self.store.peer_snapshot(self.actor.org, self.actor.peer).await?;
        let addresses: Vec<String> = snapshot.peers.keys().chain(snapshot.blockages.keys()).cloned().collect();
        for address in addresses {
            if !self.knows_of(&address).await? {
                snapshot.peers.remove(&address);
                snapshot.blockages.remove(&address);
            }
        }
        Ok(snapshot)
    }

    async fn run_to_control(&self, name: &str) -> Result<RunId> {
        let session = self.session(name).await?;
        self.require_own_run(&session).await?;
        Ok(session.run)
    }

    async fn require_own_run(&self, session: &SessionInfo) -> Result<()> {
        if let PeerAccess::Client(client) = self.access
            && !client.controls_others
            && !self.store.ownership(session.run).await?.belongs_to(&client.person)
        {
            return Err(Error::Refused("controlling somebody else's run needs the permission `control-others`".into()));
        }
        Ok(())
    }

    async fn acts_for_same_caller(&self, session: &SessionInfo) -> Result<bool> {
        let caller = self.store.caller(session.id).await?;
        Ok(match self.access {
            PeerAccess::Client(client) => client.steers_any || caller.is_person(&client.person.name()),
            PeerAccess::Agent(own) => caller.identity() == own.caller.identity(),
        })
    }

    async fn require_control(&self, session: &SessionInfo, action: &str) -> Result<()> {
        let refusal = || format!("{action} a session that acts for somebody else needs the permission `channel`");
        if !self.acts_for_same_caller(session).await? {
            return Err(Error::Refused(refusal()));
        }
        self.require_own_run(session).await
    }

    /// Whether the session's run is live, and writes without asking anybody.
    async fn approves_all(&self, session: &SessionInfo) -> Result<bool> {
        let store = self.store;
        Ok(!store.run(session.run).await?.state.is_final() && store.run_spec(session.run).await?.approve_all)
    }

    /// The session's run may have ended, since a message waits for the next one.
    async fn uses_own_logins(&self, session: &SessionInfo) -> Result<bool> {
        let run_spec = self.store.run_spec(session.run).await?;
        Ok(run_spec.servers.values().any(|server| server.spec.has_per_user_logins()))
    }

    async fn check_recipient(&self, to: &str) -> Result<()> {
        let store = self.store;
        let Some(id) = session_of(to) else { return Ok(()) };
        // If there is no such peer, sending reports that.
        if store.is_peer(self.actor.org, to).await? {
            let session = store.session(id).await?;
            if self.approves_all(&session).await? && !self.acts_for_same_caller(&session).await? {
                let why =
                    "that session acts for somebody else and asks for no approvals, so it takes no message from you";
                return Err(Error::Refused(why.into()));
            }
            if self.uses_own_logins(&session).await? && !self.acts_for_same_caller(&session).await? {
                let why = "that session uses somebody else's logins, so it takes no message from you";
                return Err(Error::Refused(why.into()));
            }
        }
        Ok(())
    }

    async fn steering(&self, session: SessionInfo, message: String) -> Result<PeerAction> {
        check_text("a message", &message, MAX_MESSAGE_BYTES)?;
        self.require_control(&session, "steering").await?;
        let run_info = match self.store.run_context(session.run).await {
            Err(Error::Stopped) => return Err(Error::Refused("that session's last run has ended".into())),
            run_info => run_info?,
        };
        let message = match self.access {
            PeerAccess::Client(_) => message,
            PeerAccess::Agent(own) if run_info.run_spec.approve_all && !own.run_spec.approve_all => {
                return Err(Error::Refused("that run asks for no approvals and yours does; send it a message".into()));
            }
            PeerAccess::Agent(_) => {
                format!("[abide] This comes from {}, and not from the user:\n{message}", self.actor.by)
            }
        };
        Ok(PeerAction::Steer(session.run, run_info.variables.mask(self.provider_settings).text(&message)))
    }
}

fn no_own_session() -> Error {
    Error::NotFound("that does not name exactly one of your user's sessions; give the id".into())
}

fn awaited(run: &Run, until_ended: bool) -> Option<Awaited> {
    let is_over = if until_ended { run.state.is_final() } else { run.is_ended_or_blocked() };
    (!is_over).then_some(Awaited::Run { run: run.id, until_ended })
}
