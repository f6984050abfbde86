//! Opens a page in the user's browser.

use std::{
    ffi::OsStr,
    io::{self, Write},
    process::Stdio,
};

use maud::{DOCTYPE, html};
use tokio::process::Command;
use url::Url;

use crate::environment::env;

/// How long a browser has to start and to read a redirect file.
const REDIRECT_FILE_SECONDS: u32 = 60;

/// The address has been printed, so a failure here loses nothing.
pub fn open_browser(page: &Url) {
    start_browser(page.as_str().as_ref());
}

/// Opens a page whose address is a secret.
///
/// Every account on the machine can read a program's arguments. So the browser gets the path of a file that only the user
/// can read, and that file redirects to the page.
pub fn open_browser_privately(page: &Url) -> io::Result<()> {
    let mut file = tempfile::Builder::new().prefix("abide-console-").suffix(".html").tempfile()?;
    file.write_all(redirect_page(page).as_bytes())?;

    // This process ends before the browser has read the file, so another one removes it.
    let mut remover = without_streams("/bin/sh");
    remover.arg("-c").arg(format!(r#"sleep {REDIRECT_FILE_SECONDS}; rm -f -- "$0""#)).arg(file.path());
    // In a process group of its own, it is not ended when the terminal closes.
    remover.process_group(0).spawn()?;

    let path = file.into_temp_path().keep()?;
    start_browser(path.as_os_str());
    Ok(())
}

fn start_browser(target: &OsStr) {
    let program = env("BROWSER").unwrap_or(if cfg!(target_os = "macos") { "open" } else { "xdg-open" }.into());
    let _ = without_streams(&program).arg(target).spawn();
}

fn without_streams(program: &str) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

fn redirect_page(page: &Url) -> String {
    let refresh = format!("0;url={page}");
    let markup = html! {
        (DOCTYPE)
        meta charset="utf-8";
        meta http-equiv="refresh" content=(refresh);
        title { "abide" }
        a href=(page.as_str()) { "Open the console" }
    };
    markup.into_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_is_escaped_in_the_redirect_page() {
        let page = redirect_page(&Url::parse(r#"http://a"b.example/sign-in?code=1&run=2"#).unwrap());
        let escaped = "http://a&quot;b.example/sign-in?code=1&amp;run=2";
        assert!(page.contains(&format!(r#"content="0;url={escaped}""#)), "{page}");
        assert!(page.contains(&format!(r#"href="{escaped}""#)), "{page}");
    }
}
