//! The files from which systemd and launchd run `abide up`.

pub type Settings = Vec<(&'static str, String)>;

pub fn systemd_unit(program: &str, settings: &Settings) -> String {
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%"));
    let settings: String =
        settings.iter().map(|(name, value)| format!("Environment={}\n", quoted(&format!("{name}={value}")))).collect();
    let program = quoted(program);
    format!(
        "[Unit]\nDescription=abide's worker\n\n[Service]\nType=oneshot\nRemainAfterExit=yes\n{settings}ExecStart={program} up\nExecStop={program} down\n\n\
         [Install]\nWantedBy=default.target\n"
    )
}

pub fn launchd_agent(label: &str, program: &str, settings: &Settings) -> String {
    let string = |text: &str| {
        format!("<string>{}</string>", text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"))
    };
    let settings: String = settings.iter().map(|(name, value)| format!("<key>{name}</key>{}", string(value))).collect();
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<plist version=\"1.0\"><dict>\n<key>Label</key>{}\n\
         <key>ProgramArguments</key><array>{}<string>up</string></array>\n<key>EnvironmentVariables</key><dict>{settings}</dict>\n\
         <key>RunAtLoad</key><true/>\n<key>AbandonProcessGroup</key><true/>\n</dict></plist>\n",
        string(label),
        string(program)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_paths_stay_text() {
        let settings = vec![("ABIDE_HOME", r#"/a "b" 5%h\<&"#.to_owned())];
        assert!(
            systemd_unit("/my bin/abide", &settings)
                .contains("Environment=\"ABIDE_HOME=/a \\\"b\\\" 5%%h\\\\<&\"\nExecStart=\"/my bin/abide\" up\n")
        );
        assert!(launchd_agent("x", "abide", &settings).contains(r#"<string>/a "b" 5%h\&lt;&amp;</string>"#));
    }
}
