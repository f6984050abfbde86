//! Editors allow `//` and `/* */` in their JSON, which YAML would take for text.
//!
//! A crate for JSON alone would also cut the unquoted URLs of YAML that is written in braces.

/// Comments become blanks, so that every position stays as it is. The text is left alone from its first document without braces.
pub(super) fn blanked(text: &str) -> String {
    let mut kept = String::with_capacity(text.len());
    let mut rest = text;
    let mut depth = 0usize;
    // Without it, a file of nothing but openings would be searched to its end for each.
    let mut may_close = true;
    while let Some(first) = rest.chars().next() {
        let line = || rest.find('\n').unwrap_or(rest.len());
        let block = if may_close { rest.strip_prefix("/*").and_then(|inside| inside.find("*/")) } else { None };
        may_close &= block.is_some() || !rest.starts_with("/*");
        let comment = block.map(|inside| inside + 4).or_else(|| rest.starts_with("//").then(line));
        let (token, after) = rest.split_at(comment.unwrap_or_else(|| match first {
            ' ' | '\t' | '\n' | '{' => 1,
            '#' => line(),
            _ if depth == 0 && rest.starts_with("---") => 3,
            _ if depth == 0 => rest.len(),
            '}' | '[' | ']' | ',' | ':' => 1,
            '"' | '\'' => quoted(rest, first),
            _ => unquoted(rest),
        }));
        match token {
            "{" => depth += 1,
            "}" => depth = depth.saturating_sub(1),
            _ => {}
        }
        match comment {
            Some(_) => kept.extend(token.bytes().map(|byte| if byte == b'\n' { '\n' } else { ' ' })),
            None => kept += token,
        }
        rest = after;
    }
    kept
}

/// The length of the string that `text` begins with.
fn quoted(text: &str, quote: char) -> usize {
    let mut letters = text.char_indices().skip(1);
    while let Some((at, letter)) = letters.next() {
        if letter == quote {
            return at + 1;
        }
        if letter == '\\' && quote == '"' {
            letters.next();
        }
    }
    text.len()
}

/// A number or a keyword of JSON ends where a comment begins. In any other word of YAML, slashes are text.
fn unquoted(text: &str) -> usize {
    let word = text.find(|letter: char| !letter.is_ascii_alphanumeric() && !"+-.".contains(letter));
    let word = &text[..word.unwrap_or(text.len())];
    if serde_json::from_str::<serde_json::Value>(word).is_ok() {
        return word.len();
    }
    let ends = |&(at, letter): &(usize, char)| ",[]{}\n".contains(letter) || text[at..].starts_with(": ");
    text.char_indices().skip(1).find(ends).map_or(text.len(), |(at, _)| at)
}

#[cfg(test)]
mod tests {
    use super::blanked;

    #[test]
    fn a_comment_goes_wherever_json_has_one() {
        for (written, read) in [
            ("// é\n{}", "     \n{}"),
            ("/* a\nb */ {}", "    \n     {}"),
            (r#"{"a": ["-y", /* " */ "b"]} // c"#, r#"{"a": ["-y",         "b"]}     "#),
            ("{\"a\": 1// b\n, \"c\": true /**/}", "{\"a\": 1    \n, \"c\": true     }"),
            ("{}\n---\n{a: 'b', // it's\n}", "{}\n---\n{a: 'b',        \n}"),
        ] {
            assert_eq!(blanked(written), read);
        }
    }

    #[test]
    fn slashes_in_a_value_stay() {
        for written in [
            r#"{"a": "http://b/*\"//", "c\\": "*/ //"}"#,
            "{url: http://a/*, b: 'c // d', e: f // g */}",
            "{a: [/*.txt, /*.md]}",
            "{a: b} # c // d",
            "a: |\n  {\n  // b\n  }",
            "{}\n---\na: |\n  // b",
        ] {
            assert_eq!(blanked(written), written);
        }
    }
}
