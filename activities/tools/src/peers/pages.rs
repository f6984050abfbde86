//! The log of a run or a session, a page at a time.
//! A run's cursor is the last event's `seq`. A session's cursor has the turn of that event's run before it.

use abide_peers::{Paging, PeerErrorCode};
use abide_proto::{
    event::{Event, View},
    id::{RunId, SessionId},
    message::clip,
};
use abide_store::{Result, Store};
use serde_json::{Value, json};

/// The limit on a page's events, as JSON.
const PAGE_BYTES: usize = 16 << 10;

struct Page {
    view: View,
    events: Vec<Value>,
    bytes: usize,
}

pub(super) async fn of_run(store: &Store, run: RunId, Paging { view, cursor }: Paging) -> Result<Value> {
    let mut page = Page::new(view)?;
    let mut seq = cursor.as_deref().map_or(Ok(0), number)?;
    let more = page.fill(store, run, &mut seq).await?;
    Ok(json!({"events": page.events, "cursor": seq.to_string(), "more": more}))
}

pub(super) async fn of_session(store: &Store, session: SessionId, Paging { view, cursor }: Paging) -> Result<Value> {
    let (turn, seq) = cursor.as_deref().map_or(("1", "0"), |cursor| cursor.split_once('.').unwrap_or_default());
    let mut page = Page::new(view)?;
    let mut turn = number(turn)?;
    let mut seq = number(seq)?;
    let mut more = false;
    while let Some(run) = store.run_at_position(session, turn).await? {
        let has_ended = store.run(run).await?.state.is_final();
        more = page.fill(store, run, &mut seq).await?;
        if more || !has_ended || store.run_at_position(session, turn + 1).await?.is_none() {
            break;
        }
        (turn, seq) = (turn + 1, 0);
    }
    Ok(json!({"session": session, "events": page.events, "cursor": format!("{turn}.{seq}"), "more": more}))
}

fn number<T: std::str::FromStr>(text: &str) -> Result<T> {
    text.parse().map_err(|_| {
        PeerErrorCode::InvalidArguments.because("give the `cursor` of this tool's last page, or none").into()
    })
}

impl Page {
    fn new(view: Option<String>) -> Result<Self> {
        let view = view.map_or(Ok(View::Conversation), |view| view.parse());
        let view = view
            .map_err(|_| PeerErrorCode::InvalidArguments.because("a view is conversation, results, tools or debug"))?;
        Ok(Self { view, events: Vec::new(), bytes: "[]".len() })
    }

    /// Moves the cursor on. Returns true if the page is full before the log's end.
    async fn fill(&mut self, store: &Store, run: RunId, seq: &mut u64) -> Result<bool> {
        while let events @ [_, ..] = &store.events(run, *seq).await?[..] {
            for event in events {
                if self.view.shows(event) {
                    let (shown, size) = fitted(event);
                    if self.bytes + size > PAGE_BYTES && !self.events.is_empty() {
                        return Ok(true);
                    }
                    self.events.push(shown);
                    self.bytes += size;
                }
                *seq = event.seq;
            }
        }
        Ok(false)
    }
}

/// Returns the event as JSON, with its size. One that would not fit a page loses the middle of its long fields.
fn fitted(event: &Event) -> (Value, usize) {
    let mut shown = json!(event);
    let mut chars = PAGE_BYTES;
    loop {
        let size = shown.to_string().len() + ",".len();
        if size + "[]".len() <= PAGE_BYTES || chars == 0 {
            return (shown, size);
        }
        (shown, chars) = (json!(event), chars * 3 / 4);
        for field in shown.as_object_mut().into_iter().flat_map(|fields| fields.values_mut()) {
            let text = field.as_str().map_or_else(|| field.to_string(), str::to_owned);
            if text.len() > chars {
                *field = clip(text, chars).into();
            }
        }
        shown["shortened"] = true.into();
    }
}
