//! What a command has printed, in bounded memory: its start and its end.

use serde::{Deserialize, Serialize};

const HEAD_BYTES: usize = 256 << 10;
const TAIL_BYTES: usize = 768 << 10;
const PAGE_BYTES: usize = 16 << 10;

/// A cursor counts the bytes of all the text, dropped ones too.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Output {
    head: String,
    dropped: u64,
    tail: String,
    /// What confinement may have kept the command from. It is known once the command has ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocked: Option<String>,
}

/// One part of a command's output.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputPage {
    pub text: String,
    pub start: u64,
    /// Where the next page begins.
    pub cursor: u64,
    pub total: u64,
    /// How many bytes of the total were dropped. They follow the first 256 KiB.
    pub dropped: u64,
    /// What confinement may have kept the command from. Every page has it.
    pub blocked: Option<String>,
}

impl Output {
    pub fn push(&mut self, text: &str) {
        let room = if self.tail.is_empty() { text.floor_char_boundary(HEAD_BYTES - self.head.len()) } else { 0 };
        self.head += &text[..room];
        self.tail += &text[room..];
        if self.tail.len() > 2 * TAIL_BYTES {
            let excess = self.tail.ceil_char_boundary(self.tail.len() - TAIL_BYTES);
            self.tail.drain(..excess);
            self.dropped += excess as u64;
        }
    }

    /// The first and the last page, which is where errors are.
    pub fn first_and_last_page(&self) -> String {
        format!("{}\n{}", self.page(0).text, self.page(-(PAGE_BYTES as i64)).text)
    }

    /// A cursor below zero counts from the end. One in what was dropped moves on to what follows that.
    pub fn page(&self, cursor: i64) -> OutputPage {
        let tail_start = self.head.len() as u64 + self.dropped;
        let total = tail_start + self.tail.len() as u64;
        let cursor = u64::try_from(cursor).unwrap_or(total.saturating_sub(cursor.unsigned_abs())).min(total);
        let (part, start) = if cursor < self.head.len() as u64 { (&self.head, 0) } else { (&self.tail, tail_start) };
        let from = part.ceil_char_boundary(cursor.saturating_sub(start) as usize);
        let to = part.floor_char_boundary(from + PAGE_BYTES);
        OutputPage {
            text: part[from..to].into(),
            start: start + from as u64,
            cursor: start + to as u64,
            total,
            dropped: self.dropped,
            blocked: self.blocked.clone(),
        }
    }
}

/// Takes the text out of bytes that arrive in pieces, and leaves the start of a character that is not whole yet.
pub fn take_text(bytes: &mut Vec<u8>) -> String {
    let is_start = |at: &usize| {
        str::from_utf8(&bytes[*at..]).is_err_and(|fault| fault.valid_up_to() == 0 && fault.error_len().is_none())
    };
    let end = (bytes.len().saturating_sub(3)..bytes.len()).find(is_start).unwrap_or(bytes.len());
    let text =
        str::from_utf8(&bytes[..end]).map_or_else(|_| String::from_utf8_lossy(&bytes[..end]).into_owned(), Into::into);
    bytes.drain(..end);
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_hold_the_start_and_the_end_and_split_no_character() {
        let text: String = (0..400_000).map(|n| format!("{n}é😀")).collect();
        let mut output = Output::default();
        let mut pending = Vec::new();
        for piece in text.as_bytes().chunks(4099) {
            pending.extend(piece);
            output.push(&take_text(&mut pending));
        }
        assert!(output.head.len() + output.tail.len() <= HEAD_BYTES + 2 * TAIL_BYTES);

        let mut cursor = 0;
        let mut read = 0;
        while cursor < text.len() {
            let page = output.page(cursor as i64);
            (cursor, read) = (page.cursor as usize, read + page.text.len());
            assert!(page.text.len() <= PAGE_BYTES && text[..cursor].ends_with(&page.text));
        }
        assert!(output.dropped > 0 && read + output.dropped as usize == text.len());
        assert_eq!(output.page(-5).text, "😀");
        assert_eq!(output.page(i64::MAX).text, "");
    }
}
