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

use abide_executor::{Launch, Network};
use abide_proto::{
    document::{HarnessSpec, Preset},
    failure::{Code, Failure},
    id::SessionId,
};

use crate::{
    hosts::needed_hosts,
    login::LentLogin,
    preset::{locate, recipe},
    repository_settings,
    session_home::SessionHome,
    user_files::{UserFiles, user_files},
    user_home::UserHome,
};

pub struct Preparation {
    /// Of a command at the top of the workspace, with no program yet.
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
}

pub struct PreparedLaunch {
    pub(crate) launch: Launch,
    pub(crate) workspace: PathBuf,
    pub(crate) login: Option<LentLogin>,
}

impl Preparation {
    /// Reads and writes files, so it blocks.
    pub fn prepare(mut self) -> Result<PreparedLaunch, Failure> {
        let recipe = recipe(&self.spec);
        let program = locate(&self.spec, &self.origin)?;
        self.launch.program = program.display().to_string();
        self.launch.args = recipe.args.iter().map(|&arg| arg.into()).chain(self.spec.acp.args.clone()).collect();
        self.launch.env.extend(recipe.env.iter().map(|&(name, value)| (name.into(), value.into())));
        if let Some(confinement) = &mut self.launch.confinement {
            confinement.allow_program(&program);
            for installation in recipe.installation {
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
            return Ok(PreparedLaunch { launch: self.launch, workspace, login: None });
        };
        let files = user_files(preset);
        let user = UserHome::new(self.user_home.clone(), files, &self.launch.env);
        let session = Arc::new(SessionHome::open(&self.abide_home, self.session)?);

        self.move_into(&session, files)?;
        self.fill(&session, &user, preset)?;
        let login = self.lend_login(&session, &user, files)?;

        repository_settings::hide(preset, &mut self.launch, &user.path, self.can_confine)?;
        repository_settings::ignore(preset, &mut self.launch, &session)?;

        let settings = files.settings.iter().filter_map(|name| String::from_utf8(session.read(name)?).ok());
        self.confine_network(preset, &settings.collect::<Vec<_>>());
        Ok(PreparedLaunch { launch: self.launch, workspace, login })
    }

    fn move_into(&mut self, session: &SessionHome, files: UserFiles) -> io::Result<()> {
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

    fn fill(&mut self, session: &SessionHome, user: &UserHome, preset: Preset) -> io::Result<()> {
        user.copy_settings(session)?;
        if let Some(confinement) = &mut self.launch.confinement {
            user.link_folders(session, confinement)?;
        }
        if preset == Preset::Claude {
            user.copy_claude_account(session)?;
            if cfg!(target_os = "macos") {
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

    fn lend_login(
        &self,
        session: &Arc<SessionHome>,
        user: &UserHome,
        files: UserFiles,
    ) -> io::Result<Option<LentLogin>> {
        let Some(file) = files.login else { return Ok(None) };
        let is_declared = |name: &&str| self.launch.env.get(*name).is_some_and(|key| !key.trim().is_empty());
        let original = if files.key_variables.iter().any(is_declared) { None } else { Some(user.locate(file.path)) };
        LentLogin::lend(session.clone(), file, original).map(Some)
    }

    fn confine_network(&mut self, preset: Preset, settings: &[String]) {
        let Some(mut hosts) = self.allowed_hosts.take() else { return };
        hosts.extend(needed_hosts(preset, &self.launch, settings));
        if let Some(confinement) = &mut self.launch.confinement {
            confinement.network = Network::private(format!("harness-{}", self.session), hosts);
        }
    }
}
