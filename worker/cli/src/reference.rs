//! `abide completions` and `abide man`, which are made from the command line's own grammar.

use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::{exit::Exit, globals::Globals, grammar::Cli, output};

pub fn completions(shell: Shell) -> Result<Exit> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "abide", &mut script);
    output::out_piece(&String::from_utf8(script)?);
    Ok(Exit::Done)
}

pub fn man(globals: &Globals, folder: &Path) -> Result<Exit> {
    let written = std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(Cli::command(), folder));
    written.with_context(|| format!("cannot write to {}", folder.display()))?;
    match globals.json {
        true => output::json(&serde_json::json!({"folder": folder.to_string_lossy()})),
        false => output::out(format_args!("Wrote abide.1, and a page for each command, to {}.", folder.display())),
    }
    Ok(Exit::Done)
}
