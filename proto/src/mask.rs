//! Takes secrets out of text before it is stored, logged or sent to a model.

use std::{collections::BTreeSet, sync::OnceLock};

use aho_corasick::{AhoCorasick, MatchKind};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::message::Part;

/// A shorter value would match all over ordinary text, and masking it there would give it away.
pub const SHORTEST_SECRET: usize = 4;

/// Of a secret with several lines, the shorter ones are masked only within the whole.
const SHORTEST_LINE: usize = 16;

const URL_RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// Replaces each secret with `[secret NAME]`: as it is, escaped for JSON, or encoded for a URL.
#[derive(Clone)]
pub struct Mask {
    spellings: Vec<String>,
    labels: Vec<String>,
    finder: AhoCorasick,
    streaming: OnceLock<AhoCorasick>,
}

impl Mask {
    pub fn new<'a>(secrets: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        Self::build(Vec::new(), Vec::new(), secrets)
    }

    /// With one more secret, such as a token that has just been issued.
    pub fn with(&self, name: &str, value: &str) -> Self {
        self.with_all([(name, value)])
    }

    pub fn with_all<'a>(&self, secrets: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        Self::build(self.spellings.clone(), self.labels.clone(), secrets)
    }

    /// The labels of the secrets that a stream of bytes holds.
    pub fn found_in(&self, bytes: impl std::io::Read) -> std::io::Result<BTreeSet<&str>> {
        // Only an automaton that reports matches as it meets them can search a stream.
        let finder = self.streaming.get_or_init(|| AhoCorasick::new(&self.spellings).expect("as the other was built"));
        match self.spellings.is_empty() {
            true => Ok(BTreeSet::new()),
            false => finder.stream_find_iter(bytes).map(|found| Ok(&*self.labels[found?.pattern()])).collect(),
        }
    }

    fn build<'a>(
        mut spellings: Vec<String>,
        mut labels: Vec<String>,
        secrets: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Self {
        for (name, value) in secrets {
            // A value read from a file often ends in a line break that its echo lacks.
            let value = value.trim();
            if value.len() < SHORTEST_SECRET {
                continue;
            }
            for spelling in spellings_of(value) {
                if !spellings.contains(&spelling) {
                    spellings.push(spelling);
                    labels.push(format!("[secret {name}]"));
                }
            }
        }
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&spellings);
        Self {
            finder: finder.expect("secrets are far below the automaton's size limit"),
            spellings,
            labels,
            streaming: OnceLock::new(),
        }
    }

    pub fn text(&self, text: &str) -> String {
        if self.spellings.is_empty() { text.to_owned() } else { self.finder.replace_all(text, &self.labels) }
    }

    /// The start of the text. It is masked first, since half of a secret would not be found.
    pub fn excerpt(&self, text: &str, chars: usize) -> String {
        let mut masked = self.text(text);
        if let Some((cut, _)) = masked.char_indices().nth(chars) {
            masked.replace_range(cut.., "…");
        }
        masked
    }

    /// The label of a secret that was masked in this text.
    pub fn label_in(&self, masked: &str) -> Option<&str> {
        self.labels.iter().map(String::as_str).find(|label| masked.contains(label))
    }

    pub fn json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.json(item)).collect(),
            Value::Object(fields) => fields.iter().map(|(key, value)| (self.text(key), self.json(value))).collect(),
            other => other.clone(),
        }
    }

    /// Opaque parts stay as they are, since their provider checks a signature over them.
    pub fn parts(&self, parts: &mut [Part]) {
        for part in parts {
            match part {
                Part::Text(text) => *text = self.text(text),
                Part::Call(call) => call.arguments = self.text(&call.arguments),
                Part::Image { .. } | Part::Opaque(_) => {}
            }
        }
    }

    /// For text that arrives in pieces: takes and masks all of `pending` but an end that could grow into a secret.
    pub fn drain(&self, pending: &mut String) -> String {
        let longest = self.spellings.iter().map(String::len).max().unwrap_or(0);
        let could_grow = |at: &usize| {
            pending.get(*at..).is_some_and(|end| self.spellings.iter().any(|spelling| spelling.starts_with(end)))
        };
        let mut cut = (pending.len().saturating_sub(longest)..pending.len()).find(could_grow).unwrap_or(pending.len());
        if let Some(straddling) = self.finder.find_iter(pending.as_str()).find(|found| found.range().contains(&cut)) {
            cut = straddling.start();
        }
        let ready = self.text(&pending[..cut]);
        pending.drain(..cut);
        ready
    }
}

fn spellings_of(value: &str) -> Vec<String> {
    let json = Value::from(value).to_string();
    let json = &json[1..json.len() - 1];
    let escaping = |text: &str, escaped: fn(char) -> bool| -> String {
        let units = |c: char| c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect();
        text.chars().map(|c| if escaped(c) { units(c) } else { c.to_string() }).collect()
    };
    let python = escaping(json, |c| !c.is_ascii());
    let (php, go) = (python.replace('/', "\\/"), escaping(json, |c| "&<>".contains(c)));
    let url = utf8_percent_encode(value, URL_RESERVED).to_string();
    let form = url.replace("%20", "+").replace("%2A", "*").replace('~', "%7E");
    // A private key may come back line by line, as in a log.
    let lines = value.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_LINE && !line.starts_with("-----"));
    [value, json, &python, &php, &go, &url, &form].into_iter().chain(lines).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::Mask;

    #[test]
    fn every_spelling_is_masked() {
        let mask = Mask::new([("KEY", "p\"w d/1\n"), ("PIN", "12")]);
        assert_eq!(
            mask.text(r#"p"w d/1 "p\"w d/1" p%22w%20d%2F1 p%22w+d%2F1 12"#),
            r#"[secret KEY] "[secret KEY]" [secret KEY] [secret KEY] 12"#
        );
    }

    #[test]
    fn other_languages_escapes_and_single_lines_are_masked() {
        let mask =
            Mask::new([("KEY", "a/é&b"), ("PEM", "-----BEGIN KEY-----\nMIIEvQIBADANBgkqhkiG\n-----END KEY-----")]);
        for spelling in [r"a/\u00e9&b", r"a\/\u00e9&b", r"a/é\u0026b"] {
            assert_eq!(mask.text(spelling), "[secret KEY]");
        }
        assert_eq!(mask.text("> MIIEvQIBADANBgkqhkiG"), "> [secret PEM]");
    }

    #[test]
    fn a_secret_inside_a_longer_one_leaves_no_rest() {
        assert_eq!(Mask::new([("A", "abcd"), ("B", "abcdef")]).text("abcdef abcd"), "[secret B] [secret A]");
    }

    #[test]
    fn a_stream_is_masked_wherever_it_is_split() {
        let mask = Mask::new([("KEY", "séc-sé")]);
        let text = "a séc-sé b séc c.";
        for split in (0..text.len()).filter(|at| text.is_char_boundary(*at)) {
            let mut pending = text[..split].to_owned();
            let mut seen = mask.drain(&mut pending);
            pending.push_str(&text[split..]);
            seen += &mask.drain(&mut pending);
            assert_eq!(seen, "a [secret KEY] b séc c.", "split at {split}");
        }
    }
}
