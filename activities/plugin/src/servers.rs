//! A plugin's MCP servers, and their variables.

use abide_documents::{
    Kind, MAX_FILE_BYTES, McpServerSpec, Spec, VariableSpec,
    plugin::{DATA_VARIABLES, PLAIN_VARIABLES, ROOT_VARIABLES, WarningKind},
};
use serde_json::{Value, json};

use crate::{instructions::with_variables, manifest::parse_json_object, reader::PackageReader};

impl PackageReader<'_> {
    pub fn servers(&mut self) {
        let declared = self.manifest.values("mcpServers");
        let mut configs = Vec::new();
        let mut files = Vec::new();
        for given in &declared {
            match given {
                Value::Object(_) => configs.push((self.manifest.path, given.clone())),
                path => files.extend(self.declared("mcpServers", path)),
            }
        }
        if configs.is_empty() && files.is_empty() {
            files.extend(
                [self.manifest.servers_file, ".mcp.json", "mcp.json"].into_iter().find(|path| self.package.has(path)),
            );
        }
        for path in files {
            match self
                .package
                .file(path, MAX_FILE_BYTES)
                .ok_or("it has over 4 MiB".into())
                .and_then(|bytes| parse_json_object(path, &bytes))
            {
                Ok(config) => configs.push((path, config)),
                Err(why) => {
                    let why = why.trim_start_matches(&format!("{path}: "));
                    self.warn(WarningKind::MemberLeftOut, path, format!("its servers are left out: {why}"))
                }
            }
        }
        for (path, config) in configs {
            let servers = ["mcpServers", "mcp_servers", "servers"]
                .into_iter()
                .find_map(|wrapper| config.get(wrapper))
                .unwrap_or(&config);
            for (name, entry) in servers.as_object().into_iter().flatten().filter(|(name, _)| !name.starts_with('$')) {
                if let Err(why) = self.server(path, name, entry) {
                    self.warn(WarningKind::MemberLeftOut, path, format!("the server `{name}` is left out: {why}"));
                }
            }
        }
    }

    fn server(&mut self, path: &str, name: &str, entry: &Value) -> Result<(), String> {
        let slug = self
            .slug(name)
            .filter(|slug| !self.slugs(Kind::McpServer).contains(slug))
            .ok_or("it has no name of its own that gives a slug")?;
        if entry["url"] == "" && entry["command"].is_null() {
            return Err("its URL is empty".into());
        }
        let (entry, timeout) = to_claude_format(entry.clone());
        let config = with_variables(&json!({"mcpServers": {&slug: entry}}).to_string())
            .replace("${CLAUDE_PROJECT_DIR}", "${PWD}");
        let reading = abide_documents::read(path, config.as_bytes());
        let why = reading.errors.iter().chain(&reading.warnings).next().map(|first| first.message.clone());
        let Some(Spec::McpServer(mut spec)) = reading.documents.into_iter().next().map(|located| located.document.spec)
        else {
            return Err(why.unwrap_or_default());
        };
        reading.warnings.iter().for_each(|remark| {
            self.warn(WarningKind::SettingIgnored, path, format!("the server `{name}`: {}", remark.message))
        });
        if entry["type"] == "sse" {
            self.warn(
                WarningKind::SettingIgnored,
                path,
                format!("the server `{name}` is said to speak SSE, and is tried as streamable HTTP"),
            );
        }
        spec.stdio.iter_mut().for_each(|stdio| stdio.timeout_seconds = timeout);
        spec.http.iter_mut().for_each(|http| http.timeout_seconds = timeout);
        let declared = self.manifest.variables();
        for (key, variable) in spec.env.iter_mut().filter(|(_, variable)| variable.default.is_none()) {
            match declared.get(key) {
                Some(known) => {
                    *variable = VariableSpec { is_secret: known.is_secret || variable.is_secret, ..known.clone() }
                }
                None => variable.is_secret |= !variable.optional && !PLAIN_VARIABLES.contains(&key.as_str()),
            }
        }
        make_path_variables_optional(&mut spec);
        self.add(path, slug, Spec::McpServer(spec));
        Ok(())
    }
}

/// The worker fills these in, so no run has to.
pub(crate) fn make_path_variables_optional(server: &mut McpServerSpec) {
    for name in ROOT_VARIABLES.into_iter().chain(DATA_VARIABLES) {
        server
            .env
            .entry(name.into())
            .and_modify(|variable| *variable = VariableSpec { optional: true, ..Default::default() });
    }
}

/// Translates Codex's own settings. It also returns the timeout of a call in seconds, or 0 if there is none.
fn to_claude_format(mut entry: Value) -> (Value, u32) {
    let Some(fields) = entry.as_object_mut() else { return (entry, 0) };
    let mut take = |key: &str| fields.shift_remove(key).unwrap_or_default();
    let token = take("bearer_token_env_var");
    let fixed = take("http_headers");
    let named = take("env_http_headers");
    let passed = take("env_vars");
    let timeout = take("tool_timeout_sec").as_u64().and_then(|seconds| seconds.try_into().ok()).unwrap_or(0);
    let mut set = |map: &str, key: &str, value: Value| {
        _ = fields.entry(map).or_insert(json!({})).as_object_mut().map(|map| map.insert(key.into(), value))
    };
    token.as_str().into_iter().for_each(|name| set("headers", "Authorization", format!("Bearer ${{{name}}}").into()));
    fixed.as_object().into_iter().flatten().for_each(|(header, value)| set("headers", header, value.clone()));
    for (header, name) in named.as_object().into_iter().flatten() {
        set("headers", header, format!("${{{}}}", name.as_str().unwrap_or_default()).into());
    }
    passed
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .for_each(|name| set("env", name, format!("${{{name}:-}}").into()));
    (entry, timeout)
}
