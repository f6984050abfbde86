//! Gives one harness process a copy of the user's login, and keeps the two in sync.
//!
//! A refresh token can be used only once. If a harness renewed only its copy, the user and every other session would be signed
//! out. So the worker carries renewed tokens both ways. It takes nothing else from the copy, and it never creates a login.
//! The harness's commands can write to the copy too, so the worker takes only what looks like a renewal, and keeps what it replaces.
//! A harness also renews whenever its service refuses a token. Such tokens cannot be told from forged ones, so they are only kept
//! beside the login.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::Duration,
};

use abide_proto::id::Digest;
use jiff::Timestamp;
use serde_json::Value;

use crate::{session_home::SessionHome, user_files::LoginFile};

/// This file is next to the session's home. It holds a digest of the tokens that the original and the copy last had in
/// common.
const SHARED_TOKENS: &str = "shared-tokens";
/// How soon renewed tokens reach the user's login, and from there other sessions.
const SYNCHRONISE_LOGIN_EVERY: Duration = Duration::from_millis(500);
const BACKUP_KEPT_SECONDS: i64 = 7 * 24 * 3600;

/// A session's copy of the user's login. Dropping it removes the copy, and any key that the harness has stored in its
/// place.
pub(crate) struct LoginCopy {
    home: Arc<SessionHome>,
    file: LoginFile,
    /// The path of the user's login. It is `None` if the agent has a key of its own.
    original: Option<PathBuf>,
}

impl LoginCopy {
    pub fn create(home: Arc<SessionHome>, file: LoginFile, original: Option<PathBuf>) -> io::Result<Self> {
        let login = Self { home, file, original };
        // A worker that was killed may have left renewed tokens behind.
        login.synchronise()?;
        login.keep_unconfirmed_tokens()?;
        login.remove_copy()?;
        login.synchronise()?;
        Ok(login)
    }

    pub fn synchronise(&self) -> io::Result<()> {
        let Some(path) = &self.original else { return Ok(()) };
        let shared_tokens = fs::read_to_string(self.shared_tokens_path()).ok();
        let content = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                // The user has signed out, or has never signed in.
                return if shared_tokens.is_some() { self.remove_copy() } else { Ok(()) };
            }
            content => content?,
        };
        // Another program may be writing it just now.
        let Ok(original) = serde_json::from_slice::<Value>(&content) else { return Ok(()) };
        if shared_tokens != Some(self.digest_of_tokens(&original)) {
            self.home.write(self.file.path, without_logins_of_servers(original.clone()).to_string().as_bytes())?;
            return fs::write(self.shared_tokens_path(), self.digest_of_tokens(&original));
        }

        let now = Timestamp::now().as_second();
        let copy = self.read_copy().filter(|copy| self.file.format.is_renewal(&original, copy, now));
        let Some(renewed) = copy.and_then(|copy| self.with_tokens_of(&copy, &original)) else { return Ok(()) };
        if renewed != original {
            keep_beside_login(path, "replaced", &content, now)?;
            // The original may be a link into the user's dotfiles.
            write_privately(&path.canonicalize()?, renewed.to_string().as_bytes())?;
            fs::write(self.shared_tokens_path(), self.digest_of_tokens(&renewed))?;
        }
        Ok(())
    }

    /// Call this after `synchronise`, and before the copy is removed.
    fn keep_unconfirmed_tokens(&self) -> io::Result<()> {
        let (Some(path), Some(copy)) = (&self.original, self.read_copy()) else { return Ok(()) };
        let original = fs::read(path).ok().and_then(|content| serde_json::from_slice::<Value>(&content).ok());
        let Some(original) = original else { return Ok(()) };
        let Some(renewed) = self.with_tokens_of(&copy, &original) else { return Ok(()) };
        if renewed == original || !self.file.format.is_same_account(&original, &copy) {
            return Ok(());
        }
        tracing::warn!(login = %path.display(), "a harness has changed its tokens at an unexpected time; they are kept beside the login");
        keep_beside_login(path, "unconfirmed", renewed.to_string().as_bytes(), Timestamp::now().as_second())
    }

    fn read_copy(&self) -> Option<Value> {
        serde_json::from_slice(&self.home.read(self.file.path)?).ok()
    }

    /// Returns `None` unless the copy has every token that the original has, with the same type.
    fn with_tokens_of(&self, copy: &Value, original: &Value) -> Option<Value> {
        let mut renewed = original.clone();
        for field in self.file.token_fields {
            let Some(old) = renewed.pointer_mut(field).filter(|old| !old.is_null()) else { continue };
            let new = copy.pointer(field)?;
            let is_token = old.is_string() && new.as_str().is_some_and(is_printable_word);
            let is_time = old.is_number() && new.is_number();
            if !is_token && !is_time {
                return None;
            }
            *old = new.clone();
        }
        Some(renewed)
    }

    fn digest_of_tokens(&self, login: &Value) -> String {
        let tokens: Value = self.file.token_fields.iter().map(|field| login.pointer(field).cloned()).collect();
        Digest::of_bytes(tokens.to_string().as_bytes()).to_string()
    }

    fn remove_copy(&self) -> io::Result<()> {
        self.home.remove(self.file.path)?;
        match fs::remove_file(self.shared_tokens_path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    fn shared_tokens_path(&self) -> PathBuf {
        self.home.worker_folder.join(SHARED_TOKENS)
    }
}

impl Drop for LoginCopy {
    fn drop(&mut self) {
        let saved = self.synchronise().and_then(|()| self.keep_unconfirmed_tokens());
        if let Err(error) = saved.and_then(|()| self.remove_copy()) {
            tracing::warn!(%error, "cannot take back the login of a harness");
        }
    }
}

fn is_printable_word(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic())
}

/// Saves a backup next to the login. Each backup has its own name, so that a second forged renewal does not destroy the
/// last real login.
fn keep_beside_login(path: &Path, kind: &str, content: &[u8], now: i64) -> io::Result<()> {
    let prefix = format!("{}.{kind}-", path.file_name().expect("a file has a name").to_string_lossy());
    write_privately(&path.with_file_name(format!("{prefix}{now}")), content)?;
    for entry in fs::read_dir(path.parent().expect("a file is in a folder"))?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let kept_at = name.strip_prefix(prefix.as_str()).and_then(|time| time.parse::<i64>().ok());
        if kept_at.is_some_and(|time| time < now - BACKUP_KEPT_SECONDS) {
            // Another session may have removed it just now.
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}

/// Only the user can read the file, and a reader gets either the old content or the new.
fn write_privately(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut temporary = tempfile::NamedTempFile::new_in(path.parent().expect("a file is in a folder"))?;
    temporary.write_all(content)?;
    temporary.as_file().sync_all()?;
    temporary.persist(path)?;
    Ok(())
}

/// Claude Code keeps the tokens of the user's MCP servers in the same file.
fn without_logins_of_servers(mut login: Value) -> Value {
    if let Some(fields) = login.as_object_mut() {
        fields.remove("mcpOAuth");
    }
    login
}

/// Keeps the copy and the original in sync until the copy is dropped.
pub(crate) async fn keep_login_synchronised(login: Weak<LoginCopy>) {
    loop {
        tokio::time::sleep(SYNCHRONISE_LOGIN_EVERY).await;
        let Some(login) = login.upgrade() else { return };
        if let Err(error) = login.synchronise() {
            tracing::warn!(%error, "cannot pass on the renewed tokens of a harness");
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::renewal::LoginFormat;

    const FILE: LoginFile = LoginFile {
        path: "auth.json",
        token_fields: &["/token", "/expires"],
        format: LoginFormat::ExpiryField("/expires"),
    };
    /// The year 2100, in milliseconds.
    const LATER: i64 = 4_102_444_800_000;

    struct User {
        folder: tempfile::TempDir,
    }

    impl User {
        fn with(login: Option<Value>) -> Self {
            let user = Self { folder: tempfile::tempdir().unwrap() };
            if let Some(login) = login {
                fs::write(user.path(), login.to_string()).unwrap();
            }
            user
        }

        fn path(&self) -> PathBuf {
            self.folder.path().join("auth.json")
        }

        fn login(&self) -> Value {
            fs::read_to_string(self.path()).unwrap().parse().unwrap()
        }

        fn kept(&self, kind: &str) -> Vec<String> {
            let paths = fs::read_dir(self.folder.path()).unwrap().map(|entry| entry.unwrap().path());
            let kept = paths.filter(|path| path.to_string_lossy().contains(&format!("auth.json.{kind}-")));
            kept.map(|path| fs::read_to_string(path).unwrap()).collect()
        }

        fn copy_for_session(&self, session: u128) -> LoginCopy {
            let home = SessionHome::open(self.folder.path(), uuid::Uuid::from_u128(session).into()).unwrap();
            LoginCopy::create(Arc::new(home), FILE, Some(self.path())).unwrap()
        }
    }

    fn copy_of(login: &LoginCopy) -> Option<Value> {
        login.home.read(FILE.path).map(|content| serde_json::from_slice(&content).unwrap())
    }

    fn overwrite_copy(login: &LoginCopy, content: Value) {
        login.home.write(FILE.path, content.to_string().as_bytes()).unwrap();
    }

    #[test]
    fn renewed_tokens_and_nothing_else_reach_the_user_and_other_sessions() {
        let user = User::with(Some(json!({"token": "a", "expires": 1, "url": "kept", "mcpOAuth": "private"})));
        let first = user.copy_for_session(1);
        let second = user.copy_for_session(2);
        assert_eq!(copy_of(&first).unwrap(), json!({"token": "a", "expires": 1, "url": "kept"}));

        overwrite_copy(&first, json!({"token": "b", "expires": LATER, "url": "changed", "helper": "added"}));
        first.synchronise().unwrap();
        second.synchronise().unwrap();
        assert_eq!(user.login(), json!({"token": "b", "expires": LATER, "url": "kept", "mcpOAuth": "private"}));
        assert_eq!(copy_of(&second).unwrap()["token"], "b");
    }

    #[test]
    fn tokens_that_change_far_from_their_expiry_are_only_kept_beside_the_login() {
        let login = json!({"token": "a", "expires": LATER});
        let user = User::with(Some(login.clone()));
        let renewed = json!({"token": "b", "expires": 2 * LATER});
        overwrite_copy(&user.copy_for_session(1), renewed.clone());
        assert_eq!((user.login(), user.kept("unconfirmed")), (login, vec![renewed.to_string()]));
    }

    #[test]
    fn a_replaced_login_is_kept_for_a_week() {
        let login = json!({"token": "a", "expires": 1});
        let user = User::with(Some(login.clone()));
        fs::write(user.folder.path().join("auth.json.replaced-1"), "long ago").unwrap();
        overwrite_copy(&user.copy_for_session(1), json!({"token": "b", "expires": LATER}));
        assert_eq!(user.kept("replaced"), [login.to_string()]);
        assert!(user.kept("unconfirmed").is_empty());
    }

    #[test]
    fn a_copy_that_is_no_renewal_changes_nothing() {
        let login = json!({"token": "a", "expires": 1});
        let user = User::with(Some(login.clone()));
        for content in [
            json!({"key": "the agent's"}),
            json!({"token": "", "expires": LATER}),
            json!({"token": {}, "expires": LATER}),
        ] {
            overwrite_copy(&user.copy_for_session(1), content);
            assert_eq!(user.login(), login);
        }
    }

    #[test]
    fn a_key_that_a_harness_stores_is_neither_given_to_the_user_nor_kept() {
        let user = User::with(None);
        let login = user.copy_for_session(1);
        overwrite_copy(&login, json!({"token": "the agent's", "expires": 1}));
        login.synchronise().unwrap();
        assert!(copy_of(&login).is_some());
        let copy = login.home.path.join(FILE.path);
        drop(login);
        assert!(!user.path().exists() && !copy.exists());
    }

    #[test]
    fn the_users_own_change_wins_and_signing_out_holds() {
        let user = User::with(Some(json!({"token": "a"})));
        let login = user.copy_for_session(1);
        overwrite_copy(&login, json!({"token": "renewed"}));
        fs::write(user.path(), json!({"token": "another account"}).to_string()).unwrap();
        login.synchronise().unwrap();
        assert_eq!([&user.login()["token"], &copy_of(&login).unwrap()["token"]], ["another account"; 2]);

        fs::remove_file(user.path()).unwrap();
        login.synchronise().unwrap();
        assert!(copy_of(&login).is_none() && !user.path().exists());
    }

    #[test]
    fn tokens_that_were_renewed_before_a_crash_are_saved_at_the_next_start() {
        let user = User::with(Some(json!({"token": "a", "expires": 1})));
        let login = user.copy_for_session(1);
        overwrite_copy(&login, json!({"token": "b", "expires": LATER}));
        std::mem::forget(login);
        assert_eq!(copy_of(&user.copy_for_session(1)).unwrap()["token"], "b");
        assert_eq!(user.login()["token"], "b");
    }
}
