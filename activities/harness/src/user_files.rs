//! Which of the user's own files each known harness needs, and how it is pointed at copies of them.
//!
//! All paths are relative to a home: the user's for the original, and the session's for the copy.

use std::collections::BTreeMap;

use abide_documents::Preset;

use crate::renewal::LoginFormat;

#[derive(Clone, Copy, Default)]
pub(crate) struct UserFiles {
    /// The variables that move the harness's folders, each with the folder that it moves.
    pub variables: &'static [(&'static str, &'static str)],
    /// These files are copied at every start, so that nothing a harness has written into them lasts.
    pub settings: &'static [&'static str],
    /// These files are copied like the settings, except for an agent that has its own key.
    pub secrets: &'static [&'static str],
    /// Other places in the session's home that can hold the user's secrets, such as the harness's backups of its settings.
    pub other_secret_paths: &'static [&'static str],
    /// These folders are linked, and are read-only.
    pub folders: &'static [&'static str],
    pub login: Option<LoginFile>,
    /// An agent that declares one of these has its own key, and does not get the user's login.
    pub key_variables: &'static [&'static str],
    /// The secrets that the harness reads for itself are in variables that begin with one of these.
    pub own_variable_prefixes: &'static [&'static str],
    /// Where the harness keeps conversations, under paths that contain their ids.
    pub conversations: &'static [&'static str],
}

impl UserFiles {
    /// The places in the session's home that can hold a key or a token.
    pub fn with_credentials(&self) -> Vec<&'static str> {
        let mut names = [self.settings, self.secrets, self.other_secret_paths].concat();
        names.retain(|name| !name.ends_with(".md"));
        names.extend(self.login.map(|login| login.path));
        names
    }

    pub fn has_own_key(&self, env: &BTreeMap<String, String>) -> bool {
        self.key_variables.iter().any(|name| env.get(*name).is_some_and(|key| !key.trim().is_empty()))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct LoginFile {
    pub path: &'static str,
    /// JSON pointers to the fields that change when the harness renews its tokens.
    pub token_fields: &'static [&'static str],
    pub format: LoginFormat,
}

pub(crate) fn user_files(preset: Preset) -> UserFiles {
    match preset {
        Preset::Claude => UserFiles {
            variables: &[("CLAUDE_CONFIG_DIR", ".claude")],
            settings: &[".claude/settings.json", ".claude/CLAUDE.md"],
            secrets: &[],
            other_secret_paths: &[".claude/.claude.json", ".claude/.claude.json.backup", ".claude/backups"],
            folders: &[
                ".claude/agents",
                ".claude/commands",
                ".claude/hooks",
                ".claude/output-styles",
                ".claude/plugins",
                ".claude/rules",
                ".claude/skills",
            ],
            login: Some(LoginFile {
                path: ".claude/.credentials.json",
                token_fields: &[
                    "/claudeAiOauth/accessToken",
                    "/claudeAiOauth/refreshToken",
                    "/claudeAiOauth/expiresAt",
                ],
                format: LoginFormat::ExpiryField("/claudeAiOauth/expiresAt"),
            }),
            key_variables: &["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"],
            own_variable_prefixes: &["ANTHROPIC_", "CLAUDE_", "AWS_", "AZURE_", "GOOGLE_", "OTEL_"],
            conversations: &[".claude/projects"],
        },
        Preset::Codex => UserFiles {
            variables: &[("CODEX_HOME", ".codex")],
            settings: &[".codex/config.toml", ".codex/.env", ".codex/AGENTS.md", ".codex/hooks.json"],
            secrets: &[],
            other_secret_paths: &[".codex/shell_snapshots"],
            folders: &[".codex/prompts", ".codex/rules", ".codex/skills"],
            login: Some(LoginFile {
                path: ".codex/auth.json",
                token_fields: &["/tokens/id_token", "/tokens/access_token", "/tokens/refresh_token", "/last_refresh"],
                format: LoginFormat::Codex,
            }),
            key_variables: &["CODEX_API_KEY"],
            own_variable_prefixes: &["OPENAI_", "CODEX_", "AWS_", "AZURE_", "OTEL_"],
            conversations: &[".codex/sessions"],
        },
        Preset::Gemini => UserFiles {
            variables: &[("GEMINI_CLI_HOME", "")],
            settings: &[".gemini/settings.json", ".gemini/.env", ".gemini/GEMINI.md"],
            // Google's refresh token stays valid when it is used, so a copy of the login is enough.
            secrets: &[".gemini/gemini-credentials.json", ".gemini/google_accounts.json", ".gemini/oauth_creds.json"],
            folders: &[
                ".gemini/agents",
                ".gemini/commands",
                ".gemini/extensions",
                ".gemini/policies",
                ".gemini/skills",
            ],
            key_variables: &["GEMINI_API_KEY", "GOOGLE_API_KEY"],
            own_variable_prefixes: &["GEMINI_", "GOOGLE_", "OTEL_"],
            conversations: &[".gemini/tmp"],
            ..UserFiles::default()
        },
        Preset::Qwen => UserFiles {
            variables: &[("QWEN_HOME", ".qwen")],
            settings: &[".qwen/settings.json", ".qwen/.env", ".qwen/QWEN.md", ".qwen/output-language.md"],
            secrets: &[],
            other_secret_paths: &[".qwen/settings.json.orig"],
            folders: &[".qwen/agents", ".qwen/commands", ".qwen/rules", ".qwen/skills"],
            login: Some(LoginFile {
                path: ".qwen/oauth_creds.json",
                token_fields: &["/access_token", "/refresh_token", "/expiry_date"],
                format: LoginFormat::ExpiryField("/expiry_date"),
            }),
            key_variables: &[
                "OPENAI_API_KEY",
                "ANTHROPIC_API_KEY",
                "GEMINI_API_KEY",
                "GOOGLE_API_KEY",
                "DASHSCOPE_API_KEY",
            ],
            own_variable_prefixes: &[
                "QWEN_",
                "OPENAI_",
                "ANTHROPIC_",
                "GEMINI_",
                "GOOGLE_",
                "DASHSCOPE_",
                "BAILIAN_",
                "OTEL_",
            ],
            conversations: &[".qwen/projects"],
        },
        Preset::Cursor => UserFiles {
            variables: &[
                ("CURSOR_CONFIG_DIR", ".cursor"),
                ("CURSOR_DATA_DIR", ".cursor"),
                ("XDG_CONFIG_HOME", ".config"),
            ],
            settings: &[".cursor/cli-config.json"],
            secrets: &[],
            other_secret_paths: &[],
            folders: &[],
            login: Some(LoginFile {
                path: ".config/cursor/auth.json",
                token_fields: &["/accessToken", "/refreshToken"],
                format: LoginFormat::WebToken("/accessToken"),
            }),
            key_variables: &["CURSOR_API_KEY"],
            own_variable_prefixes: &["CURSOR_"],
            conversations: &[".cursor/acp-sessions", ".cursor/chats"],
        },
        Preset::Native => UserFiles::default(),
    }
}
