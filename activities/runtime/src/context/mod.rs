//! What a worker keeps in memory about a run. All of it comes from the store, and can be dropped at any time.

mod byte_cache;
mod shared_plans;
pub mod transcript;

use std::sync::Arc;

use abide_dispatch::{CallContext, Evaluator, mcp_store::ServerKey};
use abide_documents::{McpServerUsage, OnUnknownOutcome, variables::Variables};
use abide_mask::Mask;
use abide_mcp::Server;
use abide_proto::{
    caller::Caller,
    catalog::Verdicts,
    failure::Code,
    id::{Digest, RunId, SessionId},
    placeholders::Values,
};
use abide_rules::{
    plan::{Plan, PlannedTool, RunSpec},
    request_prefix::RequestPrefix,
    tool_kind::ToolKind,
};
use abide_runs::ParentRun;
use abide_store::{Store, TranscriptNews};
use parking_lot::Mutex;

use crate::{
    Result,
    capacity::{KIB, Limits},
    context::{
        byte_cache::{ByteCache, json_bytes},
        shared_plans::{LoadedPlan, SharedPlans},
        transcript::{Transcript, TranscriptReader},
    },
    model_health::ModelHealth,
};

/// What a context takes apart from its documents, mostly for its mask.
const CONTEXT_BYTES: usize = 8 * KIB;
/// A parsed document takes about this many times the bytes of its JSON.
const PARSED_PER_JSON_BYTE: usize = 3;

/// Each transcript is kept with the incarnation that read it.
type TranscriptCache = Mutex<ByteCache<RunId, (u32, Transcript)>>;

/// Loads the [`RunContext`] of a run, and caches the latest ones.
///
/// Transcripts have a cache of their own, so that a few long ones do not push out the contexts of all other runs.
pub struct Contexts {
    store: Store,
    /// The worker's own provider keys and addresses.
    provider_settings: Values,
    evaluator: Arc<dyn Evaluator>,
    cache: Mutex<ByteCache<RunId, Arc<RunContext>>>,
    shared_plans: Arc<SharedPlans>,
    transcripts: Arc<TranscriptCache>,
}

/// A value from the store, with its digest and the length of its JSON.
struct Loaded<T> {
    digest: Digest,
    value: Arc<T>,
    json_bytes: usize,
}

impl<T: serde::Serialize> Loaded<T> {
    fn new(digest: Digest, value: Arc<T>) -> Self {
        Self { digest, json_bytes: json_bytes(&*value), value }
    }
}

/// A transcript whose new messages are still as they are stored, and not as the model gets them.
pub struct UnwordedTranscript {
    known: Transcript,
    news: TranscriptNews,
}

pub struct RunContext {
    store: Store,
    pub run: RunId,
    pub org: String,
    pub incarnation: u32,
    /// The run whose workspace it works in.
    pub family: RunId,
    pub family_session: SessionId,
    pub caller: Caller,
    /// The user whose own logins it uses.
    pub login_user: Option<String>,
    /// A digest of an earlier session.
    pub earlier: Option<String>,
    pub session: SessionId,
    pub run_spec: RunSpec,
    pub variables: Variables,
    pub mask: Mask,
    pub evaluator: Arc<dyn Evaluator>,
    pub model_health: Mutex<ModelHealth>,
    run_spec_json_bytes: usize,
    plan: Mutex<Option<Arc<LoadedPlan>>>,
    shared_plans: Arc<SharedPlans>,
    request_prefix: Mutex<Option<Loaded<RequestPrefix>>>,
    transcripts: Arc<TranscriptCache>,
}

impl Contexts {
    pub fn new(store: Store, provider_settings: Values, evaluator: Arc<dyn Evaluator>, limits: Limits) -> Self {
        let cache = Mutex::new(ByteCache::new(limits.context_cache_bytes()));
        let transcripts = Arc::new(Mutex::new(ByteCache::new(limits.transcript_cache_bytes())));
        Self { store, provider_settings, evaluator, cache, shared_plans: Arc::default(), transcripts }
    }

    pub async fn get(&self, run: RunId) -> Result<Arc<RunContext>> {
        // A recovery starts a new incarnation, which may have other variables.
        let incarnation = self.store.incarnation(run).await?.number;
        self.of_incarnation(run, incarnation).await
    }

    /// Returns the cached context without asking the store. It may be that of an earlier incarnation.
    pub async fn last(&self, run: RunId) -> Result<Arc<RunContext>> {
        let cached = self.cache.lock().get(&run).cloned();
        match cached {
            Some(context) => Ok(context),
            None => self.get(run).await,
        }
    }

    /// Brings the cached context and its plan up to date, and returns the run's incarnation.
    pub async fn refresh(&self, run: RunId) -> Result<u32> {
        let (context, version) = tokio::join!(self.get(run), self.store.plan_version(run));
        let context = context?;
        if let Some(version) = version? {
            context.plan_of(&version).await?;
        }
        Ok(context.incarnation)
    }

    /// `incarnation` is what the store has lately given as the run's.
    pub async fn of_incarnation(&self, run: RunId, incarnation: u32) -> Result<Arc<RunContext>> {
        let cached = self.cache.lock().get(&run).cloned();
        if let Some(context) = cached
            && context.incarnation == incarnation
        {
            // It may have loaded its plan since it was last measured.
            self.keep(&context);
            return Ok(context);
        }
        let mut run_info = self.store.run_context(run).await?;
        // A script of replies and a workflow's files are read from the plugin's package.
        let mut models = run_info.run_spec.model.iter().chain(&run_info.run_spec.agent.spec.fallback_models);
        let is_scripted = models.any(|model| model.starts_with("script/"));
        if let Some(package) = &run_info.run_spec.agent.package
            && (is_scripted || run_info.run_spec.workflow.is_some())
        {
            run_info.run_spec.agent.origin = self.store.unpack_package(&run_info.org, package).await?;
        }
        let context = Arc::new(RunContext {
            store: self.store.clone(),
            run,
            session: run_info.session,
            run_spec_json_bytes: json_bytes(&run_info.run_spec),
            run_spec: run_info.run_spec,
            mask: run_info.variables.mask(&self.provider_settings),
            variables: run_info.variables,
            evaluator: self.evaluator.clone(),
            model_health: Mutex::default(),
            plan: Mutex::default(),
            shared_plans: self.shared_plans.clone(),
            org: run_info.org,
            caller: run_info.caller,
            login_user: run_info.login_user,
            incarnation,
            family: run_info.family,
            family_session: run_info.family_session,
            earlier: run_info.context,
            request_prefix: Mutex::default(),
            transcripts: self.transcripts.clone(),
        });
        self.keep(&context);
        Ok(context)
    }

    fn keep(&self, context: &Arc<RunContext>) {
        let bytes = context.bytes();
        self.cache.lock().put(context.run, context.clone(), bytes);
    }

    pub fn forget(&self, run: RunId) {
        self.cache.lock().remove(&run);
        self.transcripts.lock().remove(&run);
    }

    pub fn forget_transcripts(&self) {
        self.transcripts.lock().clear();
    }
}

impl RunContext {
    pub async fn plan(&self) -> Result<Arc<Plan>> {
        Ok(self.required_plan().await?.1)
    }

    async fn required_plan(&self) -> Result<(Digest, Arc<Plan>)> {
        Ok(self.versioned_plan().await?.ok_or(Code::Internal.because("a step ran before the run's setup"))?)
    }

    /// Returns the current plan, since drift revises it. Returns None until setup has finished.
    pub async fn versioned_plan(&self) -> Result<Option<(Digest, Arc<Plan>)>> {
        let Some(version) = self.store.plan_version(self.run).await? else { return Ok(None) };
        let plan = self.plan_of(&version).await?;
        Ok(Some((version, plan)))
    }

    /// Returns the plan that was read last, without asking the store whether it has been revised since.
    pub async fn last_plan(&self) -> Result<(Digest, Arc<Plan>)> {
        let cached = self.plan.lock().as_ref().map(|plan| (plan.digest.clone(), plan.value.clone()));
        match cached {
            Some(cached) => Ok(cached),
            None => self.required_plan().await,
        }
    }

    /// Whether the run still has this plan. If not, [`Self::last_plan`] then returns the new one.
    pub async fn has_plan(&self, version: &Digest) -> Result<bool> {
        Ok(self.required_plan().await?.0 == *version)
    }

    async fn plan_of(&self, version: &Digest) -> Result<Arc<Plan>> {
        if let Some(cached) = &*self.plan.lock()
            && cached.digest == *version
        {
            return Ok(cached.value.clone());
        }
        let loaded = match self.shared_plans.get(version) {
            Some(loaded) => loaded,
            None => self.shared_plans.share(version, self.store.plan(version).await?),
        };
        let plan = loaded.value.clone();
        *self.plan.lock() = Some(loaded);
        Ok(plan)
    }

    pub async fn request_prefix(&self, digest: Option<&Digest>) -> Result<Option<Arc<RequestPrefix>>> {
        let Some(digest) = digest else { return Ok(None) };
        if let Some(cached) = &*self.request_prefix.lock()
            && cached.digest == *digest
        {
            return Ok(Some(cached.value.clone()));
        }
        let prefix: Arc<RequestPrefix> = Arc::new(self.store.content(digest).await?);
        *self.request_prefix.lock() = Some(Loaded::new(digest.clone(), prefix.clone()));
        Ok(Some(prefix))
    }

    /// Reads what the cached transcript lacks. That needs no request prefix, so it can go with the read that names one.
    pub async fn read_transcript(&self) -> Result<UnwordedTranscript> {
        let known = self.cached_transcript().unwrap_or_default();
        let news = known.read_news(&self.store, self.session).await?;
        Ok(UnwordedTranscript { known, news })
    }

    pub async fn transcript(&self, read: UnwordedTranscript, prefix: Option<&RequestPrefix>) -> Result<Transcript> {
        let max_tool_result_chars = self.run_spec.agent.spec.execution_config.tool_result_chars();
        let reader = TranscriptReader { run: self.run, max_tool_result_chars, prefix };
        let mut transcript = read.known;
        transcript.catch_up(&self.store, &reader, read.news).await?;
        // Each message is in memory twice, since it keeps its JSON.
        self.transcripts.lock().put(self.run, (self.incarnation, transcript.clone()), 2 * transcript.bytes());
        Ok(transcript)
    }

    pub(crate) fn cached_transcript(&self) -> Option<Transcript> {
        match self.transcripts.lock().get(&self.run) {
            Some((incarnation, transcript)) if *incarnation == self.incarnation => Some(transcript.clone()),
            _ => None,
        }
    }

    /// Estimates the memory that this context takes, without its transcript.
    pub fn bytes(&self) -> usize {
        let plan = self.plan.lock().as_ref().map_or(0, LoadedPlan::json_bytes_per_run);
        let prefix = self.request_prefix.lock().as_ref().map_or(0, |prefix| prefix.json_bytes);
        CONTEXT_BYTES + PARSED_PER_JSON_BYTE * (self.run_spec_json_bytes + plan + prefix)
    }

    /// Estimates the content that a model call holds: this context, the messages, their JSON, and the request's body.
    pub fn model_call_bytes(&self, transcript: &Transcript) -> usize {
        self.bytes() + 3 * transcript.bytes()
    }

    pub fn usage(&self, slug: &str) -> &McpServerUsage {
        self.run_spec
            .agent
            .spec
            .mcp_server_usages
            .iter()
            .find(|usage| usage.slug() == slug)
            .expect("a run has only the servers that it uses")
    }

    pub fn server(&self, slug: &str) -> Server {
        Server::new(&self.store, &self.org, &self.run_spec.servers[slug], &self.variables.servers[slug], &self.caller)
            .with_login_user(self.login_user.as_deref())
    }

    /// Returns the key under which the run stores verdicts, if they are only for its user.
    ///
    /// A user may be able to change the tools that a server shows them, and so to mislead the classifier about the others.
    pub fn own_verdicts_key(&self, slug: &str) -> Option<ServerKey> {
        let has_per_user_logins = self.run_spec.servers.get(slug)?.spec.has_per_user_logins();
        let server = ServerKey { org: self.org.clone(), slug: slug.to_owned() };
        if has_per_user_logins { Some(server.for_user(self.login_user.as_deref()?)) } else { None }
    }

    /// Returns the organisation's verdicts on a server's tools, and the user's own where it has none.
    pub async fn verdicts(&self, slug: &str) -> Result<Verdicts> {
        let mut verdicts = self.store.verdicts(&ServerKey { org: self.org.clone(), slug: slug.to_owned() }).await?;
        if let Some(key) = self.own_verdicts_key(slug) {
            for (fingerprint, verdict) in self.store.verdicts(&key).await? {
                verdicts.entry(fingerprint).or_insert(verdict);
            }
        }
        Ok(verdicts)
    }

    pub async fn call_context<'a>(&self, tool: &'a PlannedTool) -> Result<CallContext<'a>> {
        let (destination, authority) = match tool.kind() {
            ToolKind::Mcp if tool.is_from_toolset && tool.operation.is_none() => {
                // Temporal's task queues and abide's workflows have no address, and take no credentials.
                let task_queue = match &self.run_spec.servers[&tool.server].spec.toolset {
                    Some(abide_documents::ToolSource::Temporal(source)) => source.task_queue.as_str(),
                    _ => abide_contract::TASK_QUEUE,
                };
                (Digest::of_bytes(task_queue.as_bytes()), Digest::of_bytes(&[]))
            }
            ToolKind::Mcp => {
                let server = self.server(&tool.server);
                (server.destination(), server.authority().await?)
            }
            _ => (Digest::of_bytes(self.session.to_string().as_bytes()), Digest::of_bytes(&[])),
        };
        Ok(self.call_context_at(tool, destination, authority))
    }

    pub fn call_context_at<'a>(
        &self,
        tool: &'a PlannedTool,
        destination: Digest,
        authority: Digest,
    ) -> CallContext<'a> {
        CallContext {
            tool,
            run: self.run,
            session: self.session,
            approve_all: self.run_spec.approve_all,
            unattended: self.run_spec.unattended,
            is_from_workflow: self.run_spec.workflow.is_some(),
            ask_on_unknown: self.run_spec.agent.spec.execution_config.on_unknown_outcome == OnUnknownOutcome::Ask,
            destination,
            authority,
            evaluator: self.evaluator.clone(),
        }
    }

    pub fn as_parent(&self) -> ParentRun<'_> {
        ParentRun { id: self.run, org: &self.org, run_spec: &self.run_spec, variables: &self.variables }
    }
}
