//! Lists sessions, and their messages.

use abide_api::{
    Convert, GetSessionRequest, ListMessagesRequest, ListMessagesResponse, ListSessionsRequest, ListSessionsResponse,
    Page, Session, SessionMessage,
};
use abide_proto::{
    event::{Event, EventKind},
    id::RunId,
    names::slugify,
};
use abide_store::SessionFilter;

use super::{Api, Result};

impl Api {
    pub(super) async fn sessions(&self, request: ListSessionsRequest) -> Result<ListSessionsResponse> {
        let page = Page::read("sessions", request.limit, request.cursor.as_deref())?;
        let filter = SessionFilter {
            reach: self.bearer.reach(),
            owner: request.owner,
            agent: request.agent.as_deref().map(slugify),
            before: page.after,
            limit: page.fetch_limit(),
        };
        let found = self.store.sessions(&request.org, &filter).await?;
        let (found, next_cursor) = page.cut(found, |session| (session.created_at, session.first_run));
        let mut sessions = Vec::new();
        for session in found {
            sessions.push(self.shown_session(session).await?);
        }
        Ok(ListSessionsResponse { sessions, next_cursor })
    }

    pub(super) async fn session(&self, request: GetSessionRequest) -> Result<Session> {
        let id = self.store.find_session(&request.org, &request.session).await?;
        self.shown_session(self.store.session_summary(id).await?).await
    }

    async fn shown_session(&self, session: abide_store::Session) -> Result<Session> {
        let for_end_user = Session {
            id: session.id.to_string(),
            agent: session.agent,
            owner: session.owner,
            created_at: session.created_at.into_api(),
            latest_run: self.run(session.latest_run).await?,
            ..Session::default()
        };
        if self.bearer.end_user().is_some() {
            return Ok(for_end_user);
        }
        Ok(Session { name: session.name, metadata: session.metadata, ..for_end_user })
    }

    pub(super) async fn messages(&self, request: ListMessagesRequest) -> Result<ListMessagesResponse> {
        let session = self.store.find_session(&request.org, &request.session).await?;
        let page = Page::read("messages", request.limit, request.cursor.as_deref())?;
        let events = self.store.session_messages(session, page.after, page.fetch_limit() as usize).await?;
        let (events, next_cursor) = page.cut(events, |(run, event)| (*run, event.seq));
        // An agent's settings for end users concern only calls, so any of the session's runs gives the same view.
        let end_user_view = match events.first() {
            Some((run, _)) => self.end_user_view(*run).await?,
            None => None,
        };
        let mut messages = Vec::new();
        for (run, event) in events {
            let shown = match &end_user_view {
                Some(view) => view.event(event).await?,
                None => Some(event),
            };
            messages.extend(shown.map(|event| to_message(run, event)));
        }
        Ok(ListMessagesResponse { messages, next_cursor })
    }
}

fn to_message(run: RunId, event: Event) -> SessionMessage {
    let role = match event.kind {
        EventKind::UserMessage | EventKind::Steered { .. } => "user",
        EventKind::PeerMessage { .. } => "peer",
        _ => "assistant",
    };
    SessionMessage {
        role: role.into(),
        text: event.text.unwrap_or_default(),
        run: run.to_string(),
        seq: event.seq,
        at: event.at.into_api(),
    }
}
