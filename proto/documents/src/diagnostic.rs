//! What is wrong with a file, and where.

use std::{fmt, ops::Range};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Diagnostic {
    pub severity: Severity,
    pub file: String,
    /// Lines are numbered from 1.
    pub line: u32,
    /// Columns are numbered from 1, and count characters.
    pub column: u32,
    pub message: String,
    /// The message with its place and an excerpt, ready to print.
    pub rendered: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Error,
    Warning,
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rendered.fmt(f)
    }
}

/// A range of bytes in a file's text.
pub(super) type Span = Range<usize>;

/// A message and its position, which [`SourceFile::diagnose`] turns into a diagnostic.
pub(super) type Finding = (Span, String);

#[derive(Debug)]
pub(super) struct SourceFile {
    pub name: String,
    pub text: String,
}

impl SourceFile {
    pub fn diagnose(&self, severity: Severity, (span, message): Finding) -> Diagnostic {
        let start = self.text.floor_char_boundary(span.start.min(self.text.trim_end().len()));
        let line_start = self.text[..start].rfind('\n').map_or(0, |at| at + 1);
        let excerpt = self.text[line_start..].split('\n').next().unwrap_or_default();
        let line = self.text[..line_start].matches('\n').count() + 1;
        let marked = start - line_start..excerpt.floor_char_boundary(span.end.max(start) - line_start);

        let level = if severity == Severity::Error { Level::ERROR } else { Level::WARNING };
        let snippet = Snippet::source(excerpt).path(&self.name).line_start(line);
        let report = level.primary_title(&message).element(snippet.annotation(AnnotationKind::Primary.span(marked)));
        Diagnostic {
            severity,
            file: self.name.clone(),
            line: line as u32,
            column: self.text[line_start..start].chars().count() as u32 + 1,
            rendered: Renderer::plain().render(&[report]),
            message,
        }
    }
}
