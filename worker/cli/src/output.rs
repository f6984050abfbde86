//! Writing to a terminal or a pipe. Text from models, tools and files is escaped here, so that it stays text.

use std::{
    fmt::Display,
    io::{IsTerminal, Write},
};

pub use abide_proto::wording::{excerpt, line, short, text};
use anstyle::{AnsiColor, Style};
use serde::Serialize;

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const NOTABLE: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

/// Prints a line on stdout. If the reader has closed the pipe, as `head` does, the command ends quietly.
pub fn out(line: impl Display) {
    stdout_written(writeln!(anstream::stdout(), "{line}"));
}

/// Prints part of a line on stdout.
pub fn out_piece(piece: &str) {
    let mut stdout = std::io::stdout();
    stdout_written(stdout.write_all(piece.as_bytes()).and_then(|()| stdout.flush()));
}

pub fn stdout_written(result: std::io::Result<()>) {
    match result {
        Ok(()) => {}
        Err(closed) if closed.kind() == std::io::ErrorKind::BrokenPipe => std::process::exit(141),
        Err(other) => {
            error(&format!("cannot write to stdout: {other}"));
            std::process::exit(1);
        }
    }
}

/// Prints a line on stderr.
pub fn note(line: impl Display) {
    let _ = writeln!(anstream::stderr(), "{line}");
}

pub fn error(message: &str) {
    note(format_args!("{BAD}error:{BAD:#} {}", text(message)));
}

pub fn warning(message: &str) {
    note(format_args!("{NOTABLE}warning:{NOTABLE:#} {}", text(message)));
}

/// Prints a run's answer. It is escaped for a terminal, and a pipe gets it byte for byte.
pub fn answer(answer: &str) {
    out_piece(&if std::io::stdout().is_terminal() { text(answer) } else { answer.to_owned() });
    if !answer.ends_with('\n') {
        out_piece("\n");
    }
}

/// Prints JSON, indented on a terminal and in one line elsewhere.
pub fn json(value: &impl Serialize) {
    if std::io::stdout().is_terminal() {
        out_piece(&(text(&serde_json::to_string_pretty(value).expect("output serialises")) + "\n"));
    } else {
        json_line(value);
    }
}

pub fn json_line(value: &impl Serialize) {
    out_piece(&(line(&serde_json::to_string(value).expect("output serialises")) + "\n"));
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    grid(header.map(Into::into).into(), rows.into_iter().map(Into::into));
}

/// Prints a table whose columns are only known at run time.
pub fn grid(header: Vec<String>, rows: impl Iterator<Item = Vec<String>>) {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    out(table.trim_fmt());
}

/// Prints names and values in two columns, except the names that have no value.
pub fn fields<const N: usize>(fields: [(&str, Option<String>); N]) {
    for (name, value) in fields {
        value.into_iter().for_each(|value| out(format_args!("{DIM}{name:8}{DIM:#} {value}")));
    }
}
