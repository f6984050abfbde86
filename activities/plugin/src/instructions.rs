//! Makes instructions that were written for another host mean the same here.

use abide_documents::plugin::{ROOT_VARIABLES, mount_point};
use abide_proto::id::Digest;

use crate::manifest::variable_name;

/// What the other hosts fill in before a model reads the text.
const NOTES: [(&str, &str); 3] = [
    ("$ARGUMENTS", "$ARGUMENTS stands for what the user has given with this request."),
    (" !`", "!`command` stands for what that command prints; run it first."),
    ("${user_config.", "A ${NAME} that the user configures is in the environment of your commands."),
];
const POSITIONS: &str = "$1, $2 and so on stand for the words that the user has given with this request.";

pub(crate) fn instructions(body: &str, package: &Digest, takes_arguments: bool) -> String {
    let root = format!("$SKILLS/{}", mount_point(package));
    let spellings = ROOT_VARIABLES.iter().flat_map(|name| [format!("${{{name}}}"), format!("${name}")]);
    let text = spellings.fold(with_variables(body), |text, spelling| text.replace(&spelling, &root));
    let spaced = format!(" {body}").replace('\n', " ");
    let notes = NOTES.iter().filter(|(mark, _)| spaced.contains(mark)).map(|(_, note)| *note);
    let notes: Vec<_> = notes.chain((takes_arguments && body.contains("$1")).then_some(POSITIONS)).collect();
    if notes.is_empty() { text } else { format!("{text}\n\n[{}]", notes.join(" ")) }
}

/// `${user_config.key}` becomes `${KEY}`.
pub(crate) fn with_variables(text: &str) -> String {
    let mut pieces = text.split("${user_config.");
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |text, piece| {
        match piece.split_once('}').filter(|(key, _)| !key.contains(char::is_whitespace)) {
            Some((key, rest)) => format!("{text}${{{}}}{rest}", variable_name(key)),
            None => format!("{text}${{user_config.{piece}"),
        }
    })
}
