//! The layout that a signed-in user's pages share: the navigation and the toasts.

use abide_api::{GetStatusRequest, ListInboxRequest};
use abide_proto::wording::line;
use maud::{Markup, html};

use crate::{
    Result,
    components::{Icon, number},
    document::{brand, document},
    user::User,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Section {
    Inbox,
    Runs,
    Operations,
    Cost,
    Servers,
    Plugins,
    Forget,
}

const SECTIONS: [(Section, &str, &str, Icon); 7] = [
    (Section::Inbox, "/", "Inbox", Icon::INBOX),
    (Section::Runs, "/runs", "Runs", Icon::PULSE),
    (Section::Operations, "/operations", "Outcomes", Icon::QUESTION),
    (Section::Cost, "/cost", "Cost", Icon::BARS),
    (Section::Servers, "/servers", "Servers", Icon::SERVER),
    (Section::Plugins, "/plugins", "Plugins", Icon::BLOCKS),
    (Section::Forget, "/forget", "Forget", Icon::CROSS),
];

impl User {
    pub async fn page(mut self, section: Section, title: &str, body: Markup) -> Result<Markup> {
        let only_total = ListInboxRequest { limit: 1, ..Default::default() };
        let waiting = self.api.list_inbox(only_total).await?.into_inner().total;
        let outage = self.api.get_status(GetStatusRequest::default()).await?.into_inner().outage;
        // The API stops counting after 1,000.
        let shown_count = if waiting > 1000 { "1,000+".into() } else { number(waiting) };
        let count = if waiting > 0 { format!("({shown_count}) ") } else { String::new() };
        let may_forget = self.may(abide_proto::access::Permission::Forget);
        let page = html! {
            a.skip href="#main" { "Skip to the page" }
            div.shell #live {
                header.side {
                    a.brand href="/" { (brand()) }
                    nav aria-label="Sections" {
                        @for (own, path, name, icon) in SECTIONS.into_iter().filter(|(own, ..)| *own != Section::Forget || may_forget) {
                            a href=(path) aria-current=[(own == section).then_some("page")] {
                                (icon) span { (name) }
                                @if own == Section::Inbox && waiting > 0 { " " span.count { (shown_count) } }
                            }
                        }
                    }
                    form.me method="post" action="/sign-out" {
                        p { b { (line(&self.sign_in.person)) } " " span { (line(&self.sign_in.org)) } }
                        button.quiet { "Sign out" }
                    }
                }
                main #main tabindex="-1" {
                    @if let Some(outage) = outage { p.notice.warn #outage { "The worker " (line(&outage)) } }
                    div #content { (body) }
                }
            }
            div.toasts {
                p.toast.warn #offline role="status" {}
                p.toast #told role="status" {}
                p.toast.bad #refused role="alert" {}
            }
        };
        Ok(document(&format!("{count}{title}"), page))
    }
}
