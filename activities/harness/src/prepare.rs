//! Turns the launch of a workspace's command into that of a harness.
//!
//! 1. The harness gets a home of its own for the session, with copies of the user's settings and login.
//! 2. It is kept from the workspace's own settings.
//! 3. If its commands can run without approval, its network is confined as theirs would be.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use abide_documents::{HarnessSpec, Preset};
use abide_executor::{Launch, Network};
use abide_proto::{
    failure::{Code, Failure},
    id::SessionId,
};
use serde_json::Value;

use crate::{
    hosts::needed_hosts,
    login::LoginCopy,
    login_mask::LoginMask,
    own_key::remove_users_keys,
    preset::{locate, preset_defaults},
    repository_settings::{self, change_settings, set},
    session_home::SessionHome,
    settings_copies::SettingsCopies,
    unneeded_settings,
    user_files::{UserFiles, user_files},
    user_home::UserHome,
};

/// Everything that is needed to prepare the launch of a harness.
pub struct Preparation {
    /// The launch of a command in the workspace's root, with no program set yet.
    pub launch: Launch,
    pub spec: HarnessSpec,
    /// The folder of the agent's file.
    pub origin: PathBuf,
    pub abide_home: PathBuf,
    pub user_home: PathBuf,
    pub session: SessionId,
    /// The harness's own id of the session's conversation, if it has begun one.
    pub conversation_id: Option<String>,
    /// Whether the system can confine a process fully.
    pub can_confine: bool,
    /// The hosts that the harness's commands may reach. `None` leaves it the machine's network.
    pub allowed_hosts: Option<Vec<String>>,
    /// The keys and tokens that are copied for the harness are added to this mask.
    pub mask: LoginMask,
}

/// A launch that is ready to start. Dropping it removes the copies of the user's files.
pub struct PreparedLaunch {
    pub(crate) launch: Launch,
    pub(crate) workspace: PathBuf,
    pub(crate) login: Option<LoginCopy>,
    pub(crate) copies: Option<SettingsCopies>,
    pub(crate) mask: LoginMask,
}

impl Preparation {
    /// This method blocks, because it reads and writes files.
    pub fn prepare(mut self) -> Result<PreparedLaunch, Failure> {
        let defaults = preset_defaults(&self.spec);
        let program = locate(&self.spec, &self.origin)?;
        self.launch.program = program.display().to_string();
        self.launch.args = defaults.args.iter().map(|&arg| arg.into()).chain(self.spec.acp.args.clone()).collect();
        self.launch.env.extend(defaults.env.iter().map(|&(name, value)| (name.into(), value.into())));
        if let Some(confinement) = &mut self.launch.confinement {
            confinement.allow_program(&program);
            for installation in defaults.installation {
                // It is missing where the program was installed in another way.
                let _ = confinement.allow_reading(&self.user_home.join(installation));
            }
        }
        let name = self.spec.name();
        self.isolate().map_err(|error| {
            Code::HarnessUnavailable.because(format!("the harness `{name}` cannot be started: {error}"))
        })
    }

    fn isolate(mut self) -> io::Result<PreparedLaunch> {
        let workspace = self.launch.folder.clone();
        let Some(preset) = self.spec.preset else {
            self.confine_network(Preset::Native, &[]);
            return Ok(PreparedLaunch { launch: self.launch, workspace, login: None, copies: None, mask: self.mask });
        };
        let files = user_files(preset);
        let user = UserHome::new(self.user_home.clone(), files, &self.launch.env);
        let session = Arc::new(SessionHome::open(&self.abide_home, self.session)?);

        self.use_session_home(&session, files)?;
        let copies = SettingsCopies::begin(session.clone(), files)?;
        self.copy_user_files(&session, &user, preset)?;
        unneeded_settings::remove(&session, files, &self.launch)?;
        if user.has_own_key {
            remove_users_keys(&session, files, &self.launch.env)?;
        }
        let login = Self::copy_login(&session, &user, files)?;
        self.mask.watch(session.clone(), files);
        deny_access_to_credentials(preset, &session, files)?;

        repository_settings::hide(preset, &mut self.launch, &user.path, self.can_confine)?;
        repository_settings::ignore(preset, &mut self.launch, &session)?;

        let settings = files.settings.iter().filter_map(|name| String::from_utf8(session.read(name)?).ok());
        self.confine_network(preset, &settings.collect::<Vec<_>>());
        Ok(PreparedLaunch { launch: self.launch, workspace, login, copies: Some(copies), mask: self.mask })
    }

    fn use_session_home(&mut self, session: &SessionHome, files: UserFiles) -> io::Result<()> {
        for (variable, folder) in files.variables {
            session.create_folder(Path::new(folder))?;
            let place: PathBuf = session.path.join(folder).components().collect();
            self.launch.env.insert((*variable).into(), place.display().to_string());
        }
        if let Some(confinement) = &mut self.launch.confinement {
            confinement.writable.push(session.path.clone());
        }
        Ok(())
    }

    fn copy_user_files(&mut self, session: &SessionHome, user: &UserHome, preset: Preset) -> io::Result<()> {
        user.copy_settings(session)?;
        if let Some(confinement) = &mut self.launch.confinement {
            user.link_folders(session, confinement)?;
        }
        if preset == Preset::Claude {
            user.copy_claude_account(session)?;
            if cfg!(target_os = "macos") && !user.has_own_key {
                self.use_claudes_keychain_entry();
            }
        }
        match &self.conversation_id {
            Some(conversation_id) if session.is_new => user.copy_conversation(session, conversation_id),
            _ => Ok(()),
        }
    }

    /// On macOS the login is in the keychain, under a name that would otherwise depend on the session's folder.
    fn use_claudes_keychain_entry(&mut self) {
        self.launch.env.entry("CLAUDE_SECURESTORAGE_CONFIG_DIR".into()).or_default();
        if let Some(confinement) = &mut self.launch.confinement {
            let locks = [".claude/.oauth_refresh.lock", ".claude/.storage-write.lock", ".claude.lock"];
            confinement.writable.extend(locks.map(|lock| self.user_home.join(lock)));
            let _ = confinement.allow_reading(&self.user_home.join("Library/Keychains"));
        }
    }

    fn copy_login(session: &Arc<SessionHome>, user: &UserHome, files: UserFiles) -> io::Result<Option<LoginCopy>> {
        let Some(file) = files.login else { return Ok(None) };
        let original = if user.has_own_key { None } else { Some(user.locate(file.path)) };
        LoginCopy::create(session.clone(), file, original).map(Some)
    }

    fn confine_network(&mut self, preset: Preset, settings: &[String]) {
        let Some(mut hosts) = self.allowed_hosts.take() else { return };
        hosts.extend(needed_hosts(preset, &self.launch, settings));
        if let Some(confinement) = &mut self.launch.confinement {
            confinement.network = Network::private(format!("harness-{}", self.session), hosts);
        }
    }
}

/// Claude Code and Qwen Code apply such rules to their file tools, and to the commands in which they recognise the path.
/// Gemini's file tools stay in the workspace anyway. Codex's `deny_read` is a setting for the machine's administrator.
fn deny_access_to_credentials(preset: Preset, session: &SessionHome, files: UserFiles) -> io::Result<()> {
    let settings_file = match preset {
        Preset::Claude => ".claude/settings.json",
        Preset::Qwen => ".qwen/settings.json",
        Preset::Codex | Preset::Gemini | Preset::Cursor | Preset::Native => return Ok(()),
    };
    change_settings(session, settings_file, |settings| {
        let mut rules = settings.pointer("/permissions/deny").and_then(Value::as_array).cloned().unwrap_or_default();
        for name in files.with_credentials() {
            for tool in ["Read", "Edit"] {
                // In a rule, an absolute path begins with two slashes.
                rules.push(format!("{tool}(/{})", session.path.join(name).display()).into());
            }
        }
        set(settings, &["permissions", "deny"], rules.into());
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const SECRET: &str = "the-users-secret";

    fn prepare_in(folder: &Path, preset: Preset, variable: &str) -> PreparedLaunch {
        let env = [(variable.to_owned(), "the-agents-key".to_owned())].into();
        let preparation = Preparation {
            launch: Launch { folder: folder.join("work"), env, ..Default::default() },
            spec: HarnessSpec { preset: Some(preset), ..Default::default() },
            origin: folder.into(),
            abide_home: folder.join("abide"),
            user_home: folder.into(),
            session: uuid::Uuid::nil().into(),
            conversation_id: None,
            can_confine: true,
            allowed_hosts: None,
            mask: LoginMask::new(abide_proto::mask::Mask::new([])),
        };
        preparation.isolate().unwrap()
    }

    fn session_has(folder: &Path, text: &str) -> bool {
        let mut entries = walkdir::WalkDir::new(folder.join("abide")).into_iter().flatten();
        entries.any(|entry| fs::read_to_string(entry.path()).is_ok_and(|content| content.contains(text)))
    }

    fn user_with(name: &str, content: &str) -> tempfile::TempDir {
        let user = tempfile::tempdir().unwrap();
        let path = user.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
        user
    }

    #[test]
    fn the_users_secrets_are_there_only_while_a_harness_without_its_own_key_runs() {
        for (preset, key_variable, name, content) in [
            (Preset::Claude, "ANTHROPIC_API_KEY", ".claude.json", r#"{"primaryApiKey": "SECRET"}"#),
            (
                Preset::Claude,
                "ANTHROPIC_API_KEY",
                ".claude/settings.json",
                r#"{"env": {"ANTHROPIC_AUTH_TOKEN": "SECRET"}}"#,
            ),
            (Preset::Gemini, "GEMINI_API_KEY", ".gemini/oauth_creds.json", r#"{"refresh_token": "SECRET"}"#),
            (Preset::Gemini, "GEMINI_API_KEY", ".gemini/.env", "export GEMINI_API_KEY=SECRET"),
            (Preset::Qwen, "OPENAI_API_KEY", ".qwen/oauth_creds.json", r#"{"refresh_token": "SECRET"}"#),
            (Preset::Qwen, "OPENAI_API_KEY", ".qwen/settings.json", r#"{"security": {"auth": {"apiKey": "SECRET"}}}"#),
        ] {
            let user = user_with(name, &content.replace("SECRET", SECRET));
            let without_key = prepare_in(user.path(), preset, "UNRELATED");
            assert!(session_has(user.path(), SECRET), "{name}");
            drop(without_key);
            assert!(!session_has(user.path(), SECRET), "{name}");

            let _with_key = prepare_in(user.path(), preset, key_variable);
            assert!(!session_has(user.path(), SECRET), "{name}");
        }
    }

    #[test]
    fn an_agents_own_key_is_used_in_place_of_the_login_that_the_settings_choose() {
        let user = user_with(".gemini/settings.json", r#"{"security": {"auth": {"selectedType": "oauth-personal"}}}"#);
        let _launch = prepare_in(user.path(), Preset::Gemini, "GEMINI_API_KEY");
        assert!(session_has(user.path(), "gemini-api-key"));
    }

    #[test]
    fn the_rules_that_protect_the_login_are_added_to_the_users() {
        let user = user_with(".claude/settings.json", r#"{"permissions": {"deny": ["WebFetch"]}}"#);
        let _launch = prepare_in(user.path(), Preset::Claude, "UNRELATED");
        assert!(session_has(user.path(), r#"["WebFetch","Read(//"#));
        assert!(session_has(user.path(), "/home/.claude/.credentials.json)"));
    }

    #[test]
    fn a_harness_that_stops_late_leaves_the_copies_of_the_next() {
        let user = user_with(".qwen/.env", "OPENAI_BASE_URL=https://models.example");
        let first = prepare_in(user.path(), Preset::Qwen, "OPENAI_API_KEY");
        let _second = prepare_in(user.path(), Preset::Qwen, "OPENAI_API_KEY");
        drop(first);
        assert!(session_has(user.path(), "https://models.example"));
    }
}
