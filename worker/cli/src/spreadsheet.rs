//! Prints CSV that is safe to open in a spreadsheet.

use abide_proto::json::plain;
use anyhow::Result;
use serde_json::Value;

use crate::output;

pub fn print_row(cells: impl Iterator<Item = String>) -> Result<()> {
    let mut row = csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
    row.write_record(cells)?;
    output::answer(&String::from_utf8(row.into_inner()?)?);
    Ok(())
}

/// An apostrophe keeps a spreadsheet from running a text as a formula, or making a number of it. A text's own is doubled,
/// so that taking one off gives the text back.
pub fn cell(value: &Value) -> String {
    let text = plain(value);
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    let is_misread = is_formula || text.starts_with(['\t', '\r', '\n', '\'']) || text.trim().parse::<f64>().is_ok();
    if is_misread && !value.is_number() { format!("'{text}") } else { text }
}
