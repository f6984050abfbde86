//! Slugs, and suggestions for a name that was not found.

/// Lower case; spaces and dots become hyphens; other characters outside `a-z0-9-` go.
pub fn slugify(name: &str) -> String {
    let hyphenated = name.trim().to_lowercase().replace([' ', '.'], "-");
    hyphenated.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '-').collect()
}

/// Like [`slugify`], for an imported name in which `_`, `:` and `/` part words too. It may be empty, or too long.
pub fn slug_of_name(name: &str) -> String {
    slugify(&name.replace(['_', ':', '/'], "-")).trim_matches('-').to_owned()
}

/// The candidate that `word` is most likely a typo of.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.to_lowercase().chars().take(100).collect();
    let scored = candidates.into_iter().map(|candidate| {
        let lower = candidate.to_lowercase();
        let contained = word.len().min(lower.len()) >= 4 && (lower.contains(&word) || word.contains(&lower));
        let likeness = strsim::normalized_damerau_levenshtein(&word, &lower);
        (if contained { 0.6 + likeness / 5.0 } else { likeness }, candidate)
    });
    scored.filter(|(score, _)| *score >= 0.6).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
}

/// The end of a sentence about a name that was not found, if another is close.
pub fn did_you_mean<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<String> {
    nearest(word, candidates).map(|name| format!("; did you mean `{name}`?"))
}
