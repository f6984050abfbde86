//! The list of commands, in the order of the help. Their arguments are defined beside the commands.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::{
    commands::{
        admin::{AuditArgs, GcArgs},
        connect::ConnectArgs,
        console::ConsoleArgs,
        control::{SendArgs, SteerArgs},
        cost::CostArgs,
        download::DownloadArgs,
        inbox::{AnswerArgs, ApprovalRef, ApproveArgs, InboxArgs, RejectArgs},
        login::LoginArgs,
        mcp::McpArgs,
        operations::ResolveArgs,
        own_logins::{LogoutArgs, OwnerArgs},
        plugin::PluginCommand,
        records::RecordsArgs,
        regression::{RecordArgs, TestArgs},
        resources::{ApplyArgs, DeleteArgs, Files, GetArgs},
        review::ReviewArgs,
        run::{ChatArgs, ForkArgs, RecoverArgs, RunArgs},
        runs::{LogsArgs, RunsArgs, WaitArgs},
        schedule::ScheduleCommand,
        token::TokenCommand,
        trigger::TriggerCommand,
    },
    run_ref::RunRef,
    worker_commands::WorkerArgs,
};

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
    Chat(ChatArgs),

    /// Create or update the resources in files, all or none
    Apply(ApplyArgs),
    /// Check files; needs no worker
    Validate(Files),
    /// Print the JSON Schema of documents, for editors
    Schema,
    /// List resources, or print one
    Get(GetArgs),
    /// Delete a resource; runs that use it go on
    Delete(DeleteArgs),

    /// Install the plugins of Claude Code, Cursor and Codex
    #[command(subcommand)]
    Plugin(PluginCommand),

    /// Discover an MCP server's tools, and decide which need approval
    Connect(ConnectArgs),
    /// Log in to an MCP server with OAuth
    Login(LoginArgs),
    /// List your own logins, to servers that have one for each user
    Logins(OwnerArgs),
    /// Remove your own login to a server
    Logout(LogoutArgs),

    /// List runs, newest first
    Runs(RunsArgs),
    /// Show a run's state, answer and usage, its tasks and children, and what it waits for
    Show(RunRef),
    /// Print a run's event log
    Logs(LogsArgs),
    /// Follow a run from its start, as `run` does
    Attach(RunRef),
    /// Wait until a run has ended or waits for a person
    Wait(WaitArgs),

    /// Report what models have cost, by customer, agent, model or day
    Cost(CostArgs),
    /// List the organisation's budgets, and how much of each is used
    Budgets,

    /// Save the files that a run has published
    Download(DownloadArgs),

    /// List what waits for a person
    Inbox(InboxArgs),
    /// Open the web console, signed in
    Console(ConsoleArgs),
    /// Serve MCP on stdio, so that Claude Code, Cursor or Codex can hand work to agents
    Mcp(McpArgs),
    /// Let a call run
    Approve(ApproveArgs),
    /// Refuse a call; the model is told, and the run goes on
    Reject(RejectArgs),
    /// Leave a call out; the run goes on without it
    Skip(ApprovalRef),
    /// Show the files that a run has changed, or decide on them
    Review(ReviewArgs),
    /// Answer a question of an agent, a server or a workflow
    Answer(AnswerArgs),
    /// List or export a datastore's records
    Records(RecordsArgs),
    /// List the writes whose outcome is unknown
    Operations {
        /// Also those that have been resolved
        #[arg(long)]
        all: bool,
    },
    /// Say what became of a write whose outcome is unknown
    Resolve(ResolveArgs),

    /// Hold a run at its next step
    Pause(RunRef),
    /// Let a paused run go on
    Resume(RunRef),
    /// Send a run a message, which enters before its next model call
    Steer(SteerArgs),
    /// Send an event to a workflow's run, which keeps it until a `listen` takes it
    Send(SendArgs),
    /// Stop a run
    Cancel(RunRef),
    /// Stop a run at once, even one whose workflow is stuck
    Terminate(RunRef),
    /// Have a failed run go on from the step at which it failed
    Recover(RecoverArgs),
    /// Begin a new session from a step of a run
    Fork(ForkArgs),

    /// List the schedules, or pause, resume or trigger one
    Schedule {
        #[command(subcommand)]
        command: Option<ScheduleCommand>,
    },
    /// List the triggers with their last deliveries, or try a payload on one
    Trigger {
        #[command(subcommand)]
        command: Option<TriggerCommand>,
    },

    /// Print a run as a file for `abide test`
    Record(RecordArgs),
    /// Check that agents still make the recorded calls, under the same gates; calls no tool
    Test(TestArgs),

    /// Run the worker and its API in the foreground
    Worker(WorkerArgs),
    /// Start the worker in the background
    Up {
        /// Also start it whenever you log in, so that waiting runs and schedules go on after a reboot
        #[arg(long)]
        at_login: bool,
    },
    /// Say whether the worker runs, and where its Temporal is
    Status,
    /// Test the installation, and for a few cents a real exchange with a model; prints no secret
    Doctor {
        /// The model to test; by default the one that an agent without a model gets
        #[arg(long, value_name = "PROVIDER/NAME")]
        model: Option<String>,
    },
    /// Stop the worker and its dev server; runs go on at the next start
    Down {
        /// Also stop starting it whenever you log in
        #[arg(long)]
        at_login: bool,
    },

    /// Make, list and revoke the tokens of the API
    #[command(subcommand)]
    Token(TokenCommand),
    /// List who has decided, applied or controlled what, newest first
    Audit(AuditArgs),
    /// Erase a customer: their sessions, files, records and logins
    Forget(crate::commands::forget::ForgetArgs),
    /// Remove old runs, and the content that no kept run needs
    Gc(GcArgs),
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
