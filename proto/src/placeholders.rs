//! Variables by name, and `${NAME}` in the settings that use them.

use std::collections::BTreeMap;

pub type Values = BTreeMap<String, String>;

pub fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit()) && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// Fills in `${NAME}` and `${NAME:-default}`. Values are not searched for further placeholders.
pub fn expand(template: &str, values: &Values) -> String {
    replace_placeholders(template, |name, default| {
        values.get(name).map(String::as_str).filter(|value| !value.is_empty()).or(default).unwrap_or("").to_owned()
    })
}

/// The names that the template uses, each with whether it has a default there.
pub fn placeholders(template: &str) -> Vec<(String, bool)> {
    let mut names = Vec::new();
    replace_placeholders(template, |name, default| {
        names.push((name.to_owned(), default.is_some()));
        String::new()
    });
    names
}

fn replace_placeholders(template: &str, mut fill: impl FnMut(&str, Option<&str>) -> String) -> String {
    let mut filled = String::new();
    let mut rest = template;
    while let Some((before, after)) = rest.split_once("${")
        && let Some((inside, tail)) = after.split_once('}')
    {
        let (name, default) = inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
        filled += before;
        if is_name(name) {
            filled += &fill(name, default);
        } else {
            filled += &format!("${{{inside}}}");
        }
        rest = tail;
    }
    filled + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_are_filled_once() {
        let values = Values::from([("A".into(), "${B}".into()), ("B".into(), "b".into()), ("E".into(), "".into())]);
        assert_eq!(
            expand("${A} ${B:-x} ${C:-y} ${E:-z} [${C}] ${not a name} $B ${", &values),
            "${B} b y z [] ${not a name} $B ${"
        );
        assert_eq!(placeholders("${A}/${B:-x}/${1}"), [("A".into(), false), ("B".into(), true)]);
    }
}
