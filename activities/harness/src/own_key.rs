//! Takes the user's secrets out of a session's copies of their settings, for an agent that has a key of its own.
//!
//! The rest stays, since it may say where the agent's key is to be sent.

use std::{collections::BTreeMap, io};

use serde_json::Value;

use crate::{
    repository_settings::{change_settings, set},
    session_home::SessionHome,
    unneeded_settings::filter_dotenv,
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
            let kept = filter_dotenv(&String::from_utf8_lossy(&content), |variable, _| !is_key(variable));
            session.write(name, kept.as_bytes())?;
        } else if name.ends_with("/settings.json") {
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
