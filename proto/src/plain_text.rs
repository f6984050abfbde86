//! Escapes untrusted text, and counts nouns. Other crates reach these through [`crate::wording`].

use crate::workspace::escaped_byte;

/// Escapes control and bidirectional characters as `\uXXXX`, which inside a JSON string means the same.
pub fn text(untrusted: &str) -> String {
    let is_unsafe = |c: char| {
        let bidirectional =
            matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        bidirectional || (c.is_control() && c != '\n' && c != '\t')
    };
    let mut safe = String::with_capacity(untrusted.len());
    for c in untrusted.replace("\r\n", "\n").chars() {
        if is_unsafe(c) { safe += &format!("\\u{:04x}", c as u32) } else { safe.push(c) }
    }
    safe
}

/// Like [`text`], on one line.
pub fn line(untrusted: &str) -> String {
    text(untrusted).replace('\n', "\\n").replace('\t', "\\t")
}

/// A byte that is not UTF-8 is written `\xNN`.
pub fn file_name(path: &str) -> String {
    line(&path.chars().map(|c| escaped_byte(c).map_or(c.into(), |byte| format!("\\x{byte:02x}"))).collect::<String>())
}

pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_and_direction_marks_stay_text() {
        let hostile = "a\u{1b}[2J\r\u{9b}\u{202e}é\n";
        assert_eq!(super::text(hostile), "a\\u001b[2J\\u000d\\u009b\\u202eé\n");
        let json = super::line(&serde_json::to_string(hostile).unwrap());
        assert!(!json.contains('\u{202e}') && serde_json::from_str::<String>(&json).unwrap() == hostile);
    }
}
