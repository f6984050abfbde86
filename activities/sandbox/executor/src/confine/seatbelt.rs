//! The profile that confines a command on macOS.
//!
//! macOS cannot give a process a loopback of its own, and the machine's has Temporal on it. So a command without the
//! network reaches no port there but its proxy's and those that `allowed_hosts` lists.

use std::{ffi::OsString, path::PathBuf};

use super::Confinement;

const BASE: &str = r#"(version 1) (allow default)
(deny file-write*) (allow file-write-data (literal "/dev/null") (subpath "/dev/fd"))
(deny signal process-info* mach-task-name) (allow signal process-info* (target same-sandbox))
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))"#;

/// The system's services would look up a name, open a URL or read the keychain on the command's behalf.
const WITHOUT_NETWORK: &str = r#"
(deny network* mach-lookup appleevent-send lsopen)
(allow mach-lookup
  (global-name "com.apple.system.opendirectoryd.libinfo")
  (global-name "com.apple.system.opendirectoryd.membership")
  (global-name "com.apple.system.notification_center")
  (global-name "com.apple.system.logger")
  (global-name "com.apple.logd")
  (global-name "com.apple.bsd.dirhelper")
  (global-name "com.apple.FSEvents"))"#;

/// The arguments of `sandbox-exec`. `only_ports` is None for a command that has the machine's network.
///
/// Later rules win. Paths go in as parameters, so that none is read as part of the profile.
pub(super) fn arguments(confinement: &Confinement, only_ports: Option<Vec<u16>>) -> Vec<OsString> {
    let mut profile = String::from(BASE);
    let mut rules: Vec<(&str, &PathBuf)> = Vec::new();
    rules.extend(confinement.hidden.iter().map(|path| ("deny file-read-data file-write*", path)));
    rules.extend(confinement.readable.iter().map(|path| ("allow file-read-data", path)));
    rules.extend(confinement.writable.iter().map(|path| ("allow file-read-data file-write*", path)));
    rules.sort_by_key(|(_, path)| path.components().count());
    rules.extend(confinement.read_only.iter().map(|path| ("deny file-write*", path)));
    if let Some(ports) = only_ports {
        profile += WITHOUT_NETWORK;
        for port in ports {
            profile += &format!("\n(allow network-outbound (remote tcp \"localhost:{port}\"))");
        }
        // A rule for the network that names a path is about Unix sockets.
        rules.extend(confinement.writable.iter().map(|path| ("allow network*", path)));
    }
    let mut arguments = Vec::new();
    for (number, (rule, path)) in rules.into_iter().enumerate() {
        let mut parameter = OsString::from(format!("-DP{number}="));
        parameter.push(path);
        arguments.push(parameter);
        profile += &format!("\n({rule} (subpath (param \"P{number}\")))");
    }
    arguments.extend(["-p".into(), profile.into()]);
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn longer_paths_come_later_and_only_the_given_ports_are_open() {
        let confinement = Confinement {
            hidden: vec!["/Users/ada/node/etc/npmrc".into(), "/Users/ada".into()],
            readable: vec!["/Users/ada/node".into()],
            ..Default::default()
        };
        let private = arguments(&confinement, Some(vec![5432]));
        assert_eq!(private[..3], ["-DP0=/Users/ada", "-DP1=/Users/ada/node", "-DP2=/Users/ada/node/etc/npmrc"]);
        let profile = private[4].to_str().unwrap();
        assert!(profile.contains("(deny network*") && profile.contains("\"localhost:5432\""), "{profile}");
        assert!(profile.ends_with("(deny file-read-data file-write* (subpath (param \"P2\")))"), "{profile}");
        assert!(!arguments(&confinement, None)[4].to_str().unwrap().contains("network"));
    }
}
