//! The options that `abide run`, `chat` and `fork` share.

use std::path::PathBuf;

use clap::Args;

use crate::values::ValueArgs;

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
pub struct RunOptions {
    /// Use this model, and not the agent's
    #[arg(long, value_name = "PROVIDER/NAME")]
    pub model: Option<String>,
    #[command(flatten)]
    pub values: ValueArgs,
    /// Ask for no approval and no review, except where a rule names approvers, or to repeat a write whose outcome is unknown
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
