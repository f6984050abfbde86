//! The command line's grammar.

use std::path::PathBuf;

use abide_documents::Kind;
use abide_proto::{event::View, run::RunState};
use clap::{
    Args, Parser, Subcommand,
    builder::{PossibleValuesParser, TypedValueParser},
};
use strum::VariantNames;

/// Runs AI agents that survive any crash, wait for people, and never send a write twice.
#[derive(Parser)]
#[command(
    name = "abide",
    version,
    after_help = "Exit status: 0 done, 1 failed or refused, 2 bad usage or an invalid document, 3 waiting for a person."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print JSON on stdout
    #[arg(long, global = true)]
    pub json: bool,
    /// The organisation to act in; by default the token's, or `default`
    #[arg(long, global = true, env = "ABIDE_ORG", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub org: Option<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Watch a real run survive a real crash; needs no key
    Demo,
    /// Run an agent or a workflow, and follow it
    Run(RunArgs),
    /// Talk with an agent, a line at a time
    Chat {
        #[arg(value_name = "NAME|FILE")]
        agent: String,
        #[command(flatten)]
        session: SessionArgs,
        #[command(flatten)]
        options: RunOptions,
    },

    /// Create or update the resources in files, all or none
    Apply {
        #[command(flatten)]
        files: Files,
        /// Tag this version of the skills, for a reference's `version`
        #[arg(long, value_name = "TAG")]
        tag: Vec<String>,
    },
    /// Check files; needs no worker
    Validate(Files),
    /// Print the JSON Schema of documents, for editors
    Schema,
    /// List resources, or print one
    Get {
        /// agent, mcp-server, environment, skill, workflow, schedule, datastore or channel
        kind: Kind,
        name: Option<String>,
    },
    /// Delete a resource; runs that use it go on
    Delete {
        /// agent, mcp-server, environment, skill, workflow, schedule, datastore or channel
        kind: Kind,
        name: String,
    },

    /// Install the plugins of Claude Code, Cursor and Codex
    #[command(subcommand)]
    Plugin(super::plugin::PluginCommand),

    /// Discover an MCP server's tools, and decide which need approval
    Connect {
        server: String,
        /// Classify with this model, and not the provider's economy model
        #[arg(long, value_name = "PROVIDER/NAME")]
        model: Option<String>,
        #[command(flatten)]
        values: ValueArgs,
    },
    /// Log in to an MCP server with OAuth
    Login {
        server: String,
        /// Only print the address to open
        #[arg(long)]
        no_browser: bool,
        #[command(flatten)]
        values: ValueArgs,
    },

    /// List runs, newest first
    Runs {
        /// Only runs in this state
        #[arg(long, value_parser = one_of::<RunState>())]
        state: Option<RunState>,
        /// Only runs of this session
        #[arg(long, value_name = "ID")]
        session: Option<String>,
        /// Also those that another run has started
        #[arg(long)]
        all: bool,
        /// At most this many, up to 1000
        #[arg(long, default_value_t = 50)]
        limit: u32,
    },
    /// Show a run's state, answer and usage, its tasks and children, and what it waits for
    Show(RunRef),
    /// Print a run's event log
    Logs {
        #[command(flatten)]
        run: RunRef,
        /// Go on until the run ends
        #[arg(short, long)]
        follow: bool,
        /// Which events to print
        #[arg(long, default_value = "conversation", value_parser = one_of::<View>())]
        view: View,
    },
    /// Follow a run from its start, as `run` does
    Attach(RunRef),
    /// Wait until a run has ended or waits for a person
    Wait {
        #[command(flatten)]
        run: RunRef,
        /// Give up after this many seconds, with exit status 1
        #[arg(long, value_name = "SECONDS", value_parser = seconds)]
        timeout: Option<std::time::Duration>,
    },

    /// Save the files that a run has published
    Download(DownloadArgs),

    /// List what waits for a person
    Inbox,
    /// Open the web console, signed in
    Console {
        /// Begin at this run, and not at the inbox
        run: Option<String>,
        /// Only print the link
        #[arg(long)]
        no_browser: bool,
    },
    /// Serve MCP on stdio, so that Claude Code, Cursor or Codex can hand work to agents
    Mcp(super::mcp::McpArgs),
    /// Let a call run
    Approve {
        #[command(flatten)]
        approval: ApprovalRef,
        /// Also let all other calls to its server, or of its built-in kind, run until this run ends
        #[arg(long)]
        all: bool,
        /// Run it with these arguments, in place of the model's
        #[arg(long, value_name = "JSON")]
        args: Option<String>,
    },
    /// Refuse a call; the model is told, and the run goes on
    Reject {
        #[command(flatten)]
        approval: ApprovalRef,
        /// What to tell the model
        #[arg(short, long, value_name = "TEXT")]
        message: Option<String>,
    },
    /// Leave a call out; the run goes on without it
    Skip(ApprovalRef),
    /// Show the files that a run has changed, or decide on them
    Review(ReviewArgs),
    /// Answer a question of an agent, a server or a workflow
    Answer {
        /// The question's id, or the start of it, as in `abide inbox`
        id: String,
        /// The form's fields, or one JSON object, or the value of its only field, or a task's outcome; those left out take their defaults
        #[arg(value_name = "FIELD=VALUE")]
        fields: Vec<String>,
        /// Refuse to answer
        #[arg(long, conflicts_with = "fields")]
        decline: bool,
    },
    /// List or export a datastore's records
    Records(super::records::RecordsArgs),
    /// List the writes whose outcome is unknown
    Operations {
        /// Also those that have been resolved
        #[arg(long)]
        all: bool,
    },
    /// Say what became of a write whose outcome is unknown
    #[command(group = clap::ArgGroup::new("outcome").required(true))]
    Resolve {
        /// The operation's id, or the start of it, as in `abide operations`
        id: String,
        /// It took effect
        #[arg(long, group = "outcome")]
        happened: bool,
        /// It had none
        #[arg(long, group = "outcome")]
        did_not_happen: bool,
    },

    /// Hold a run at its next step
    Pause(RunRef),
    /// Let a paused run go on
    Resume(RunRef),
    /// Send a run a message, which enters before its next model call
    Steer {
        #[command(flatten)]
        run: RunRef,
        message: String,
    },
    /// Send an event to a workflow's run, which keeps it until a `listen` takes it
    Send(SendArgs),
    /// Stop a run
    Cancel(RunRef),
    /// Stop a run at once, even one whose workflow is stuck
    Terminate(RunRef),
    /// Have a failed run go on from the step at which it failed
    Recover {
        #[command(flatten)]
        run: RunRef,
        /// Print the run's id, and do not follow it
        #[arg(short, long)]
        detach: bool,
        #[command(flatten)]
        values: ValueArgs,
    },
    /// Begin a new session from a step of a run
    Fork {
        #[command(flatten)]
        run: RunRef,
        /// What to tell the agent there; by default it goes on with the run's own message
        message: Option<String>,
        /// The last model call to keep, with its results; by default the latest
        #[arg(long, value_name = "N")]
        step: Option<u32>,
        /// Print the run's id, and do not follow it
        #[arg(short, long)]
        detach: bool,
        #[command(flatten)]
        options: RunOptions,
    },

    /// List the schedules, or pause, resume or trigger one
    Schedule {
        #[command(subcommand)]
        command: Option<ScheduleCommand>,
    },

    /// Print a run as a file for `abide test`
    Record {
        #[command(flatten)]
        run: RunRef,
        /// Write it to this file
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Check that agents still make the recorded calls, under the same gates; calls no tool
    Test(TestArgs),

    /// Run the worker and its API in the foreground
    Worker {
        /// Serve the API on this Unix socket too
        #[arg(long, value_name = "PATH")]
        listen: Option<PathBuf>,
        #[arg(long, hide = true)]
        background: bool,
    },
    /// Start the worker in the background
    Up {
        /// Also start it whenever you log in, so that waiting runs and schedules go on after a reboot
        #[arg(long)]
        at_login: bool,
    },
    /// Say whether the worker runs, and where its Temporal is
    Status,
    /// Stop the worker and its dev server; runs go on at the next start
    Down {
        /// Also stop starting it whenever you log in
        #[arg(long)]
        at_login: bool,
    },

    /// Make, list and revoke the tokens of the API
    #[command(subcommand)]
    Token(super::admin::TokenCommand),
    /// List who has decided, applied or controlled what, newest first
    Audit {
        #[arg(long, default_value_t = 50)]
        limit: u32,
        /// Only entries before this one
        #[arg(long, value_name = "SEQ")]
        before: Option<u64>,
    },
    /// Remove old runs, and the content that no kept run needs
    Gc(super::admin::GcArgs),
    /// Encrypt every stored secret with the first key, so that the others can be dropped
    Reseal,

    /// Print a run's Temporal history as JSON
    History(RunRef),
    /// Check that this build can replay histories; needs no worker
    Replay {
        /// From `abide history` or `temporal workflow show -o json`
        #[arg(required = true)]
        files: Vec<PathBuf>,
    },

    /// Print the script that completes abide's commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder, such as ~/.local/share/man/man1
    Man { folder: PathBuf },

    /// What a worker starts in a sandbox
    #[command(hide = true)]
    Sandbox,
    /// The demo's MCP server
    #[command(hide = true)]
    DemoShop,
}

#[derive(Subcommand)]
pub enum ScheduleCommand {
    /// List the schedules, with their next times
    List,
    /// Have it start no run until it is resumed
    Pause { name: String },
    /// Let a paused schedule go on
    Resume { name: String },
    /// Start its run now, and print the id
    Trigger { name: String },
}

#[derive(Args)]
pub struct SendArgs {
    #[command(flatten)]
    pub run: RunRef,
    /// The event's type
    #[arg(value_name = "TYPE")]
    pub kind: String,
    /// Its data: JSON, or else text
    pub data: Option<String>,
    /// Set another attribute, such as `subject` or `source`; an event with the same `id` counts once
    #[arg(long, value_name = "NAME=VALUE")]
    pub with: Vec<String>,
}

#[derive(Args)]
pub struct RunArgs {
    /// The name of an agent or a workflow, or a file with one, which is applied first
    #[arg(value_name = "NAME|FILE")]
    pub agent: String,
    /// What to tell the agent, or the workflow's input (JSON, or else text); read from stdin if that is a pipe or a file
    pub message: Option<String>,
    /// A field of the input, whose value is JSON, or else text
    #[arg(long, value_name = "KEY=VALUE", conflicts_with = "message")]
    pub input: Vec<String>,
    /// Which one is meant, if an agent and a workflow have the name
    #[arg(long, value_name = "agent|workflow")]
    pub kind: Option<Kind>,
    /// Print the run's id, and do not follow it
    #[arg(short, long)]
    pub detach: bool,
    /// The same id with the same input gives the same run
    #[arg(long, value_name = "ID")]
    pub request_id: Option<String>,
    #[command(flatten)]
    pub session: SessionArgs,
    #[command(flatten)]
    pub options: RunOptions,
}

#[derive(Args)]
pub struct SessionArgs {
    /// Continue this session
    #[arg(long, value_name = "ID", conflicts_with_all = ["context_from", "metadata"])]
    pub session: Option<String>,
    /// Tell a new session what was said in this earlier session or run
    #[arg(long, value_name = "ID")]
    pub context_from: Option<String>,
    /// Say something of a new session, such as who sent its message
    #[arg(long, value_name = "KEY=VALUE")]
    pub metadata: Vec<String>,
}

#[derive(Args)]
pub struct TestArgs {
    /// From `abide record`
    #[arg(required = true)]
    pub files: Vec<PathBuf>,
    /// Ask the real model, in place of playing the recorded replies
    #[arg(long)]
    pub live_model: bool,
    /// Ask this model, and not the agent's
    #[arg(long, value_name = "PROVIDER/NAME", requires = "live_model")]
    pub model: Option<String>,
    /// Also write a report in JUnit XML
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    #[command(flatten)]
    pub values: ValueArgs,
}

#[derive(Args)]
pub struct RunOptions {
    /// Use this model, and not the agent's
    #[arg(long, value_name = "PROVIDER/NAME")]
    pub model: Option<String>,
    #[command(flatten)]
    pub values: ValueArgs,
    /// Ask for no approval and no review, except to repeat a write whose outcome is unknown
    #[arg(long)]
    pub approve_all: bool,
    /// Skip calls that need approval, and decline questions
    #[arg(long)]
    pub unattended: bool,
    /// Work in this folder, in place, or in a clone of this repository (URL#BRANCH); several become subfolders
    #[arg(long, value_name = "[NAME=]DIR|URL")]
    pub workspace: Vec<String>,
    /// Put this file into the workspace; an image is also shown to the model
    #[arg(long, value_name = "FILE")]
    pub attach: Vec<PathBuf>,
    /// Give the session this skill, which wins over the agent's of that name
    #[arg(long, value_name = "NAME[@VERSION]")]
    pub skill: Vec<String>,
    /// Offer only the tools that read, and ask for a plan
    #[arg(long)]
    pub plan: bool,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("decision").multiple(true))]
pub struct ReviewArgs {
    #[command(flatten)]
    pub run: RunRef,
    /// Keep the agent's version of these files or folders
    #[arg(long, value_name = "PATH", num_args = 1.., group = "decision")]
    pub approve: Vec<String>,
    /// Return these to how they were before the run
    #[arg(long, value_name = "PATH", num_args = 1.., group = "decision")]
    pub reject: Vec<String>,
    /// After a conflict: leave these as they are now
    #[arg(long, value_name = "PATH", num_args = 1.., group = "decision")]
    pub keep: Vec<String>,
    /// After a conflict: take these back all the same. Your version is saved first
    #[arg(long, value_name = "PATH", num_args = 1.., group = "decision")]
    pub overwrite: Vec<String>,
    /// Approve all that has no other decision
    #[arg(long, group = "decision", conflicts_with = "reject_all")]
    pub approve_all: bool,
    /// Reject all that has no other decision
    #[arg(long, group = "decision")]
    pub reject_all: bool,
    /// What to tell the model about the rejected files, with the session's next message
    #[arg(short, long, value_name = "TEXT", requires = "decision")]
    pub message: Option<String>,
    /// Also approve changes that cannot be shown: binary, over 1 MiB, or holding a secret
    #[arg(long, requires = "decision")]
    pub acknowledge: bool,
    /// Decide only if the change set has this digest, as `--json` gave it
    #[arg(long, value_name = "SHA256", requires = "decision")]
    pub digest: Option<String>,
    /// Print all of the changes for `git apply`
    #[arg(long, conflicts_with = "decision")]
    pub patch: bool,
    /// Print the patch that takes them back
    #[arg(long, requires = "patch")]
    pub reverse: bool,
}

#[derive(Args)]
pub struct DownloadArgs {
    #[command(flatten)]
    pub run: RunRef,
    /// By default all
    pub names: Vec<String>,
    /// Where to save them
    #[arg(short, long, value_name = "FOLDER", default_value = ".")]
    pub output: PathBuf,
    /// Replace files that are there
    #[arg(long)]
    pub force: bool,
    /// Save what the run or a rejection has overwritten, in place of artifacts. Names are then files or folders
    #[arg(long)]
    pub overwritten: bool,
}

#[derive(Args)]
pub struct ValueArgs {
    /// Set a variable that is declared in `env`
    #[arg(long, value_name = "KEY=VALUE")]
    pub env: Vec<String>,
    /// Take variables from this Environment; later ones win
    #[arg(long, value_name = "NAME")]
    pub environment: Vec<String>,
}

#[derive(Args)]
pub struct Files {
    /// A YAML or JSON file, a folder of them, a skill's folder, or - for stdin
    #[arg(short, long = "file", value_name = "PATH", required = true, num_args = 1..)]
    pub files: Vec<PathBuf>,
}

#[derive(Args)]
pub struct RunRef {
    /// The run's id, or the start of it
    pub run: String,
}

#[derive(Args)]
pub struct ApprovalRef {
    /// The approval's id, or the start of it, as in `abide inbox`
    pub id: String,
}

fn one_of<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + std::str::FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse())
}

fn seconds(text: &str) -> Result<std::time::Duration, &'static str> {
    text.parse()
        .ok()
        .and_then(|seconds| std::time::Duration::try_from_secs_f64(seconds).ok())
        .ok_or("give a number of seconds")
}
