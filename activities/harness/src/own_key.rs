//! Takes the user's secrets out of a session's copies of their settings, for an agent that has a key of its own.
//!
//! The rest stays, since it may say where the agent's key is to be sent.

use std::{collections::BTreeMap, io};

use serde_json::Value;

use crate::{
    repository_settings::{change_settings, set},
    session_home::SessionHome,
    user_files::UserFiles,
};

const SIGN_IN_METHOD: [&str; 3] = ["security", "auth", "selectedType"];

pub(crate) fn remove_users_keys(
    session: &SessionHome,
    files: UserFiles,
    env: &BTreeMap<String, String>,
) -> io::Result<()> {
    let is_key = |name: &str| name.ends_with("_API_KEY") || files.key_variables.contains(&name);
    for name in files.settings {
        let Some(content) = session.read(name) else { continue };
        if name.ends_with("/.env") {
            let text = String::from_utf8_lossy(&content);
            let kept: Vec<&str> = text.lines().filter(|line| !is_key(variable_of(line))).collect();
            session.write(name, kept.join("\n").as_bytes())?;
        } else if name.ends_with("/settings.json") && !content.trim_ascii().is_empty() {
            change_settings(session, name, |settings| {
                if let Some(variables) = settings.get_mut("env").and_then(Value::as_object_mut) {
                    variables.retain(|variable, _| !is_key(variable.as_str()));
                }
                stop_using_login(settings, env);
            })?;
        }
    }
    Ok(())
}

/// The name in a line such as `export NAME=value`, also if the line is commented out.
fn variable_of(line: &str) -> &str {
    let before_value = line.split(['=', ':']).next().unwrap_or_default();
    before_value.split_whitespace().next_back().unwrap_or_default().trim_start_matches('#')
}

/// Gemini and Qwen Code would ask the user to sign in, if their settings chose a login that is not there.
fn stop_using_login(settings: &mut Value, env: &BTreeMap<String, String>) {
    let Some(auth) = settings.pointer_mut("/security/auth").and_then(Value::as_object_mut) else { return };
    auth.remove("apiKey");
    let method = auth.get("selectedType").and_then(Value::as_str).unwrap_or_default().to_owned();
    if method == "qwen-oauth" {
        // Qwen Code then chooses by its variables.
        auth.remove("selectedType");
    } else if method == "oauth-personal" {
        let has_gemini_key = env.get("GEMINI_API_KEY").is_some_and(|key| !key.trim().is_empty());
        let method = if has_gemini_key { "gemini-api-key" } else { "vertex-ai" };
        set(settings, &SIGN_IN_METHOD, method.into());
    }
}
