//! The HTML document around every page, and the pages that need no signed-in user.

use maud::{DOCTYPE, Markup, html};

/// Renders a page without navigation, for a user who may not be signed in.
pub fn standalone_page(title: &str, body: Markup) -> Markup {
    document(title, html! { main.alone { p.brand { (brand()) } div.panel.stack { h1 { (title) } (body) } } })
}

/// Renders the empty page that a browser gets first. The script then fetches the real page, with the sign-in's key.
pub fn loader() -> Markup {
    document("Loading", html! { main.alone #loading { noscript { p { "The console needs JavaScript." } } } })
}

pub fn brand() -> Markup {
    html! { img src="/assets/icon.svg" alt="" width="24" height="24"; "abide" }
}

pub fn document(title: &str, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta name="color-scheme" content="light dark";
                title { (title) " · abide" }
                link rel="icon" href="/assets/icon.svg";
                link rel="stylesheet" href="/assets/console.css";
                script type="module" src="/assets/console.js" {}
            }
            body { (body) }
        }
    }
}
