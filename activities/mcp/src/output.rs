//! What a stdio server prints beside the protocol: its stderr, and stray lines on stdout.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use abide_proto::mask::Mask;
use tokio::io::AsyncRead;
use tokio_util::{io::InspectReader, task::TaskTracker};

/// For each session, so that a chatty server cannot fill the disk.
const LOGGED_LINES: usize = 200;
const KEPT_LINES: usize = 12;
const SHOWN_LINE_CHARS: usize = 400;
const READ_LINE_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub(crate) struct Output {
    lines: Arc<Mutex<Lines>>,
    stderr: TaskTracker,
}

struct Lines {
    server: String,
    mask: Mask,
    last: VecDeque<String>,
    count: usize,
}

impl Output {
    pub fn new(server: &str, mask: &Mask) -> Self {
        let lines = Lines { server: server.to_owned(), mask: mask.clone(), last: VecDeque::new(), count: 0 };
        Self { lines: Arc::new(Mutex::new(lines)), stderr: TaskTracker::new() }
    }

    /// Gives stdout back, to be read as if nothing listened in.
    pub fn capture<R: AsyncRead + Send + Unpin + 'static>(
        &self,
        stdout: R,
        stderr: R,
    ) -> impl AsyncRead + Send + Unpin + use<R> {
        let mut stderr = InspectReader::new(stderr, self.listener(|_| true));
        self.stderr.spawn(async move { tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await });
        InspectReader::new(stdout, self.listener(|line| !line.starts_with(b"{")))
    }

    /// The end of an error message. It waits briefly for the last words of a server that is exiting.
    pub async fn last_lines(&self) -> String {
        self.stderr.close();
        let _ = tokio::time::timeout(Duration::from_millis(500), self.stderr.wait()).await;
        let lines = self.lines.lock().unwrap_or_else(PoisonError::into_inner);
        let quoted: String = lines.last.iter().map(|line| format!("\n  | {line}")).collect();
        if quoted.is_empty() { quoted } else { format!("; its last output was:{quoted}") }
    }

    /// An empty read is the end of the stream.
    fn listener(&self, wanted: fn(&[u8]) -> bool) -> impl FnMut(&[u8]) + Send + Unpin + use<> {
        let (lines, mut line) = (self.lines.clone(), Vec::new());
        move |bytes| {
            for piece in if bytes.is_empty() { b"\n" } else { bytes }.split_inclusive(|byte| *byte == b'\n') {
                line.extend(piece.iter().take(READ_LINE_BYTES - line.len()));
                if piece.ends_with(b"\n") {
                    if wanted(&line) && !line.trim_ascii().is_empty() {
                        lines.lock().unwrap_or_else(PoisonError::into_inner).push(&line);
                    }
                    line.clear();
                }
            }
        }
    }
}

impl Lines {
    fn push(&mut self, line: &[u8]) {
        let line: String =
            self.mask.text(String::from_utf8_lossy(line).trim_end()).chars().take(SHOWN_LINE_CHARS).collect();
        self.count += 1;
        match self.count {
            ..LOGGED_LINES => tracing::info!(server = self.server, line, "server output"),
            LOGGED_LINES => tracing::info!(server = self.server, "further output of this server is not logged"),
            _ => {}
        }
        if self.last.len() == KEPT_LINES {
            self.last.pop_front();
        }
        self.last.push_back(line);
    }
}
