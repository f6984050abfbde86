//! examples/web-chat, started by its own command.

use std::{fs, os::unix::fs::symlink, path::Path};

use abide_tests::{send_signal, within};
use rustix::process::Signal;
use serde_json::json;

use crate::{announced, browser::Browser, installed, stack};

#[tokio::test(flavor = "multi_thread")]
async fn the_page_asks_before_a_refund_and_keeps_its_chat_across_a_reload() {
    let mut stack = stack().await;
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/web-chat")).unwrap() {
        let file = file.unwrap();
        if let Ok(content) = fs::read(file.path()) {
            stack.write(file.file_name().to_str().unwrap(), content);
        }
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

    let mut browser = Browser::at(address);
    browser.fill("[name=text]", "Order 1042 arrived broken.");
    browser.click("text=Send");
    browser.sees(".card button", "Confirm");
    assert_eq!(browser.ask(json!(["audit", "web-chat"])), json!([]));
    let refunds = Path::new(home).join("refunds.jsonl");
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

    drop(stop);
    within("the example's end", npm.wait()).await.unwrap();
    assert!(!Path::new(home).exists());
}

/// The example stops its own worker at this signal, which npm passes on.
struct StopOnDrop(u64);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        send_signal(self.0, Signal::TERM);
    }
}
