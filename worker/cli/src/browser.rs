//! Opens a page in the user's browser.

use std::process::Stdio;

use url::Url;

use crate::environment::env;

/// The address has been printed, so a failure here loses nothing.
pub fn open_browser(page: &Url) {
    let program = env("BROWSER").unwrap_or(if cfg!(target_os = "macos") { "open" } else { "xdg-open" }.into());
    let mut command = tokio::process::Command::new(program);
    let _ = command.arg(page.as_str()).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
}
