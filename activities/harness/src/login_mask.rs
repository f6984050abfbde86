//! Masks the user's keys and tokens that a harness gets copies of, since the harness and its commands can print them.

use std::{
    collections::BTreeSet,
    sync::{Arc, LazyLock},
};

use abide_proto::mask::Mask;
use parking_lot::Mutex;
use regex::Regex;

use crate::{session_home::SessionHome, user_files::UserFiles};

/// Matches a setting such as `"accessToken": "…"` or `API_KEY=…`, with the value as its first group.
///
/// A command can write to these files. So the value is a single word, and cannot hide a whole command from a person who approves it.
static TOKEN_SETTING: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?i:token|api_?key|access_?key|secret)"?\s*[:=]\s*["']?([A-Za-z0-9][A-Za-z0-9._~+/=-]{15,})"#;
    Regex::new(pattern).expect("the pattern is valid")
});
const LABEL: &str = "of the harness's login";
const MAX_TOKENS: usize = 256;
const MAX_TOKEN_BYTES: usize = 16 << 10;

/// A run's mask, which grows by every token that its harness has had. Clones share their tokens.
#[derive(Clone)]
pub struct LoginMask(Arc<Mutex<State>>);

struct State {
    mask: Arc<Mask>,
    tokens: BTreeSet<String>,
    /// The session's home, and the files in it that the harness renews.
    watched: Option<(Arc<SessionHome>, Vec<&'static str>)>,
}

impl LoginMask {
    pub fn new(run_mask: Mask) -> Self {
        Self(Arc::new(Mutex::new(State { mask: Arc::new(run_mask), tokens: BTreeSet::new(), watched: None })))
    }

    /// Reads the login again, since the harness may have renewed it just now.
    pub fn current(&self) -> Arc<Mask> {
        let mut state = self.0.lock();
        if let Some((session, names)) = state.watched.clone() {
            state.collect_tokens(&session, &names);
        }
        state.mask.clone()
    }

    /// Returns the label under which the tokens are masked, and the tokens.
    pub fn tokens(&self) -> (String, Vec<String>) {
        self.current();
        (LABEL.into(), self.0.lock().tokens.iter().cloned().collect())
    }

    /// Call this once the user's files have been copied to the session's home.
    pub(crate) fn watch(&self, session: Arc<SessionHome>, files: UserFiles) {
        let mut state = self.0.lock();
        state.collect_tokens(&session, &files.with_credentials());
        let renewed = files.login.iter().map(|login| login.path).chain(files.secrets.iter().copied());
        state.watched = Some((session, renewed.collect()));
    }
}

impl State {
    fn collect_tokens(&mut self, session: &SessionHome, names: &[&str]) {
        let mut new_tokens = Vec::new();
        for content in names.iter().filter_map(|name| session.read(name)) {
            for found in TOKEN_SETTING.captures_iter(&String::from_utf8_lossy(&content)) {
                let token = &found[1];
                let has_room = self.tokens.len() < MAX_TOKENS && token.len() <= MAX_TOKEN_BYTES;
                if has_room && self.tokens.insert(token.to_owned()) {
                    new_tokens.push(token.to_owned());
                }
            }
        }
        if !new_tokens.is_empty() {
            self.mask = Arc::new(self.mask.with_all(new_tokens.iter().map(|token| (LABEL, token.as_str()))));
        }
    }
}

#[cfg(test)]
mod tests {
    use abide_documents::Preset;

    use super::*;
    use crate::user_files::user_files;

    #[test]
    fn keys_and_tokens_are_masked_before_and_after_a_renewal() {
        let folder = tempfile::tempdir().unwrap();
        let session = Arc::new(SessionHome::open(folder.path(), uuid::Uuid::nil().into()).unwrap());
        session.write(".codex/.env", b"OPENAI_API_KEY=the-key-of-the-user").unwrap();
        session.write(".codex/config.toml", b"env_key = 'NAME_OF_A_VARIABLE'").unwrap();
        session.write(".codex/auth.json", br#"{"tokens": {"refresh_token": "the-token-of-yesterday"}}"#).unwrap();
        let mask = LoginMask::new(Mask::new([("KEY", "the-run's")]));
        mask.watch(session.clone(), user_files(Preset::Codex));
        session.write(".codex/auth.json", br#"{"tokens": {"refresh_token": "the-token-of-today"}}"#).unwrap();

        for secret in ["the-key-of-the-user", "the-token-of-yesterday", "the-token-of-today"] {
            assert_eq!(mask.current().text(secret), "[secret of the harness's login]");
        }
        assert_eq!(mask.current().text("the-run's NAME_OF_A_VARIABLE"), "[secret KEY] NAME_OF_A_VARIABLE");
    }
}
