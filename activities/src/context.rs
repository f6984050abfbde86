//! What a worker keeps in memory about a run. All of it comes from the store, and can be dropped at any time.

use std::{
    num::NonZeroUsize,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use abide_dispatch::Subject;
use abide_mcp::Server;
use abide_proto::{
    failure::Code,
    id::{RunId, SessionId},
    mask::Mask,
    message::{Message, Part, Role, text_of},
    plan::{Pin, Plan, PlannedTool},
    variables::{Values, Variables},
};
use abide_store::Store;
use lru::LruCache;
use tokio::sync::OnceCell;

use crate::{Interruption, Result};

const CACHED_RUNS: NonZeroUsize = NonZeroUsize::new(64).unwrap();

pub(crate) struct Contexts {
    store: Store,
    /// The worker's own provider keys and addresses.
    pub provider_settings: Values,
    cache: Mutex<LruCache<RunId, Arc<RunContext>>>,
}

pub(crate) struct RunContext {
    store: Store,
    pub run: RunId,
    pub session: SessionId,
    pub pin: Pin,
    pub variables: Variables,
    pub mask: Mask,
    plan: OnceCell<Plan>,
    transcript: Mutex<Vec<Arc<Message>>>,
}

impl Contexts {
    pub fn new(store: Store, provider_settings: Values) -> Self {
        Self { store, provider_settings, cache: Mutex::new(LruCache::new(CACHED_RUNS)) }
    }

    pub async fn get(&self, run: RunId) -> Result<Arc<RunContext>> {
        if let Some(context) = lock(&self.cache).get(&run) {
            return Ok(context.clone());
        }
        let brief = self.store.brief(run).await?;
        let context = Arc::new(RunContext {
            store: self.store.clone(),
            run,
            session: brief.session,
            pin: brief.pin,
            mask: brief.variables.mask(&self.provider_settings),
            variables: brief.variables,
            plan: OnceCell::new(),
            transcript: Mutex::default(),
        });
        lock(&self.cache).put(run, context.clone());
        Ok(context)
    }

    pub fn forget(&self, run: RunId) {
        lock(&self.cache).pop(&run);
    }
}

impl RunContext {
    pub async fn plan(&self) -> Result<&Plan> {
        let unplanned = || Interruption::from(Code::Internal.because("a step ran before the run's setup"));
        self.plan.get_or_try_init(|| async { self.store.plan(self.run).await?.ok_or_else(unplanned) }).await
    }

    /// The session's messages as the model gets them. Only those that are new are read from the store.
    pub async fn transcript(&self) -> Result<Vec<Arc<Message>>> {
        let mut messages = lock(&self.transcript).clone();
        let limit = self.pin.agent.spec.execution_config.tool_result_chars();
        let new = self.store.messages(self.session, messages.len()).await?;
        messages.extend(new.into_iter().map(|message| Arc::new(shorten(message, limit))));
        lock(&self.transcript).clone_from(&messages);
        Ok(messages)
    }

    pub fn server(&self, slug: &str) -> Server {
        let pinned = &self.pin.servers[slug];
        Server::new(slug, &pinned.spec, &pinned.origin, &self.variables.servers[slug])
    }

    pub fn subject<'a>(&self, tool: &'a PlannedTool) -> Subject<'a> {
        let server = self.server(&tool.server);
        Subject {
            tool,
            session: self.session,
            approve_all: self.pin.approve_all,
            destination: self.store.keyed_digest(&server.destination()),
            authority: self.store.keyed_digest(&server.authority()),
        }
    }
}

/// Cuts the middle out of a result of more than `limit` characters.
fn shorten(mut message: Message, limit: usize) -> Message {
    if !matches!(message.role, Role::Tool { .. }) {
        return message;
    }
    let text = text_of(&message.parts);
    let length = text.chars().count();
    if length > limit {
        let offset = |chars| text.char_indices().nth(chars).map_or(text.len(), |(at, _)| at);
        let (head, tail) = (&text[..offset(limit - limit / 2)], &text[offset(length - limit / 2)..]);
        message.parts.retain(|part| !matches!(part, Part::Text(_)));
        message.parts.insert(
            0,
            Part::Text(format!("{head}\n[… {} of {length} characters are left out here …]\n{tail}", length - limit)),
        );
    }
    message
}

/// Nothing is left half changed under these locks, so a panic elsewhere need not spread.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
