//! The inbox page. It shows a card for each approval, review, question and unknown outcome that waits for a person.

pub mod approval;
mod filter;
pub mod operation;
pub mod question;

use abide_proto::{
    access::Permission,
    id::RunId,
    review::Review,
    run::Waiting,
    wording::{count, file_name},
};
use axum::extract::Query;
use jiff::Timestamp;
use maud::{Markup, html};

use self::filter::InboxFilter;
use crate::{
    Result,
    components::{self, Icon},
    layout::Section,
    user::User,
};

/// The most characters in a card's title.
const MAX_TITLE_CHARS: usize = 160;

pub async fn page(mut user: User, Query(filter): Query<InboxFilter>) -> Result<Markup> {
    let mut response = user.api.list_inbox(filter.request()?).await?.into_inner();
    let next_cursor = response.next_cursor.take();
    let is_inbox_empty = response.total == 0;
    let waiting: Waiting = response.try_into()?;
    let body = html! {
        (components::heading("Inbox", "What your runs wait for. They can wait as long as you need.", html! {}))
        @if !is_inbox_empty || filter.is_narrowed() { (filter.form()) }
        @if is_inbox_empty {
            (components::empty(Icon::CHECK, "Nothing waits for you", html! { "Approvals, reviews and questions show up here as they come." }))
        } @else if waiting.is_empty() && next_cursor.is_some() {
            p.notice #search-unfinished { "No item meets these filters so far, but the search is not over. Choose Next to go on." }
        } @else if waiting.is_empty() {
            (components::empty(Icon::CHECK, "Nothing on this page", html! { "Other items wait elsewhere in the inbox." }))
        }
        (cards(&user, &waiting))
        (filter.pager(next_cursor.as_deref()))
    };
    user.page(Section::Inbox, "Inbox", body).await
}

pub fn cards(user: &User, waiting: &Waiting) -> Markup {
    let may_decide = user.may(Permission::Approve);
    html! { @if !waiting.is_empty() {
        div.stack #waiting {
            @if !may_decide { p.notice #only-looks { "You can look. Deciding needs the permission " code { "approve" } "." } }
            @for approval in &waiting.approvals { (approval::card(approval, may_decide)) }
            @for waiting in &waiting.reviews { (review(waiting)) }
            @for question in &waiting.questions { (question::card(question, may_decide)) }
            @for operation in &waiting.operations { (operation::card(operation, may_decide)) }
        }
    } }
}

struct Card<'a> {
    id: String,
    kind: &'a str,
    title: String,
    run: RunId,
    path: &'a str,
    since: Option<Timestamp>,
}

impl Card<'_> {
    fn render(self, body: Markup) -> Markup {
        let Self { id, kind, title, run, path, since } = self;
        html! { article.card #(id) tabindex="-1" aria-labelledby={ (id) "-title" } {
            header {
                span.kind { (kind) }
                (components::run_link(run, path))
                @if let Some(since) = since { (components::time(since, "ago")) }
            }
            h2 #{ (id) "-title" } { (title) }
            (body)
        } }
    }
}

fn review(Review { run, path, files, undecided, conflicts, .. }: &Review) -> Markup {
    let title = format!("{} changed, {undecided} to decide", count(*files as usize, "file"));
    Card { id: format!("review-{run}"), kind: "Review", title, run: *run, path, since: None }.render(html! {
        @if !conflicts.is_empty() {
            p.notice.bad {
                "Rejected files have been changed meanwhile, so nothing was taken back: "
                (conflicts.iter().map(|path| file_name(path)).collect::<Vec<_>>().join(", "))
            }
        }
        div.actions { a.button.primary href={ "/runs/" (run) "/review" } { "Review the changes" } }
    })
}
