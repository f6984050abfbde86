//! examples/web-chat, started by its own command.

use std::{fs, os::unix::fs::symlink, path::PathBuf};

use abide_tests::{Issuer, Reply, Stack, Tools, send_signal, within};
use rustix::process::Signal;
use serde_json::json;
use tokio::process::Child;

use crate::{announced, browser::Browser, installed, stack};

struct Example {
    stop_on_drop: StopOnDrop,
    npm: Child,
    address: String,
    home: PathBuf,
    _stack: Stack,
}

async fn start(replaced_files: &[(&str, &str)]) -> Example {
    let mut stack = stack().await;
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/web-chat")).unwrap() {
        let file = file.unwrap();
        if let Ok(content) = fs::read(file.path()) {
            stack.write(file.file_name().to_str().unwrap(), content);
        }
    }
    for (name, content) in replaced_files {
        stack.write(name, content);
    }
    symlink(installed("web-chat/node_modules"), stack.folder().join("node_modules")).unwrap();
    let programs = stack.write("bin/.keep", "").with_file_name("");
    symlink(&stack.binary, programs.join("abide")).unwrap();
    stack.set("PATH", format!("{}:{}:{}", programs.display(), installed("node/bin"), stack.env["PATH"]));

    // The packages are installed already, and this flag skips `prestart`.
    let start = ["start", "--ignore-scripts", "--no-update-notifier"];
    let mut npm = stack.program(installed("node/bin/npm"), &start).spawn().unwrap();
    let npm_pid = npm.id().unwrap().into();
    let stop = StopOnDrop(npm_pid);
    let said = announced(&mut npm, "The chat is at ").await;
    let (address, home) = said.split_once(", and abide's home is ").unwrap();
    Example { stop_on_drop: stop, npm, address: address.into(), home: home.into(), _stack: stack }
}

impl Example {
    async fn stop(mut self) {
        drop(self.stop_on_drop);
        within("the example's end", self.npm.wait()).await.unwrap();
        assert!(!self.home.exists());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_page_asks_before_a_refund_and_keeps_its_chat_across_a_reload() {
    let example = start(&[]).await;
    let mut browser = Browser::at(&example.address);
    browser.fill("[name=text]", "Order 1042 arrived broken.");
    browser.click("text=Send");
    browser.sees(".card button", "Confirm");
    assert_eq!(browser.ask(json!(["audit", "web-chat"])), json!([]));
    let refunds = example.home.join("refunds.jsonl");
    assert!(!refunds.exists());

    browser.ask(json!(["reload"]));
    browser.click("button:text('Confirm')");
    browser.sees(".assistant p", "Sorry about the teapot!");
    let conversation = [
        "Order 1042 arrived broken.",
        "Let me look at order 1042.",
        r#"shop__find_order {"order":1042}"#,
        "Done.",
        "The teapot did arrive broken. Shall I refund it?",
        r#"shop__refund {"order":1042,"amount":42}"#,
        "Refunded $42.00 for order 1042.",
        "That is settled, as you have decided. Sorry about the teapot!",
    ];
    assert_eq!(browser.texts("[role=log] p"), conversation);
    assert_eq!(fs::read_to_string(refunds).unwrap().lines().count(), 1);
    example.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_page_has_its_user_log_in_and_fill_in_a_form() {
    let tools = Tools::start().await;
    let issuer = Issuer::start(&tools.url).await;
    tools.trust(&issuer);
    let fields = json!({"seat": {"type": "string", "enum": ["window", "aisle"]}, "bags": {"type": "integer"}});
    let form = json!({"message": "Which seat?", "requestedSchema": {"type": "object", "properties": fields}});
    tools.add("book", move |_| Reply::Ask(form.clone()));
    let documents = include_str!("booking.yaml").replace("SHOP", &tools.url);
    let script = "replies: [{calls: [{tool: book, arguments: {n: 1}}]}, {text: Booked.}]";
    let example = start(&[("support.yaml", &documents), ("script.yaml", script)]).await;

    let mut browser = Browser::at(&example.address);
    browser.fill("[name=text]", "Book it.");
    browser.click("text=Send");
    browser.click("button:text('Log in')");
    browser.sees("form.card", "Which seat?");
    assert_eq!(browser.ask(json!(["audit", "web-chat-question"])), json!([]));

    // An answer that the schema refuses leaves the form open.
    browser.fill("[name=bags]", "1.5");
    browser.click("button:text('Answer')");
    browser.sees("[role=status]", "bags");
    browser.fill("[name=bags]", "2");
    browser.click("button:text('Answer')");
    browser.sees(".assistant p", "Booked.");
    browser.sees(".card p", r#""bags":2"#);
    assert_eq!(browser.texts("form.card, [role=status]"), [""]);
    example.stop().await;
}

/// The example stops its own worker at this signal, which npm passes on.
struct StopOnDrop(u64);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        send_signal(self.0, Signal::TERM);
    }
}
