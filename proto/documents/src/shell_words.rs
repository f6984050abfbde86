//! Splits a shell command into words, so that it can be compared with `allowed_commands`.

/// The words of a command that has no operator, substitution or redirection, not even in quotes.
pub fn plain_words(line: &str) -> Option<Vec<String>> {
    let is_special = |c: char| ";&|<>()$`\\{}!#".contains(c) || (c.is_control() && c != '\t');
    shlex::split(line).filter(|words| !words.is_empty() && !line.contains(is_special))
}
