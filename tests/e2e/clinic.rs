//! The setting of the tests of datastores and channels: the example's clinic, with a model that makes the calls that its message lists.

use std::ops::Deref;

use abide_tests::{Asked, Messenger, Model, Play, Posting, Stack, Wire, eventually};
use serde_json::{Value, json};

use crate::shop::{PRIVATE, stack};

pub const STAFF: &str = "919800000001";
pub const ASHA: &str = "919800000002";
pub const BALA: &str = "919800000003";
pub const TAKEN: &str = "That slot is taken. Offer the one before or after it.";

pub struct Clinic {
    pub stack: Stack,
    pub model: Model,
    pub messenger: Messenger,
}

/// On Tuesday 5 January 2027.
pub fn book(time: &str, name: &str) -> Value {
    let record = json!({"slot": format!("2027-01-05T{time}:00+05:30"), "patient_name": name});
    json!(["!insert_record", {"collection": "bookings", "record": record}])
}

pub fn find(mut arguments: Value) -> Value {
    arguments.as_object_mut().unwrap().entry("collection").or_insert("bookings".into());
    json!(["!find_records", arguments])
}

/// A message that is a list of calls gets them, one a reply. One that starts with `say ` is echoed, and `fail` fails.
fn obey(asked: &Asked) -> Play {
    let message = asked.user.iter().rfind(|text| !text.starts_with("[abide]")).unwrap();
    let since = asked.body["messages"].as_array().unwrap().iter().rev().take_while(|message| message["role"] != "user");
    let made = since.filter(|message| message["role"] == "assistant").count();
    match message.parse::<Value>().unwrap_or_default().get(made) {
        Some(call) => Play::call(call[0].as_str().unwrap().to_owned().leak(), call[1].clone()),
        None if message == "fail" => Play::refuse(401, "no"),
        None => Play::say(message.strip_prefix("say ").unwrap_or(PRIVATE)),
    }
}

impl Clinic {
    /// Without its channels.
    pub async fn new() -> Self {
        Self::with(Model::start(obey).await).await
    }

    pub async fn with(model: Model) -> Self {
        let mut stack = stack().await;
        stack.use_model(&model);
        stack.write("home/config.toml", "webhooks_listen = '127.0.0.1:0'");
        // No caller brings the model's key to a channel's run, so the worker has to have it.
        stack.abide(&["up"]).await.exits(0);
        stack.apply(&Self::yaml()).await;
        Self { stack, model, messenger: Messenger::start().await }
    }

    pub async fn with_channels() -> Self {
        let clinic = Self::new().await;
        clinic.apply(&clinic.messenger.yaml("receptionist")).await;
        clinic
    }

    pub fn yaml() -> String {
        include_str!("../../examples/clinic.yaml").replace("script/scripts/clinic.yaml", Wire::Chat.model())
    }

    /// Starts an unattended run for this WhatsApp number.
    pub async fn begin(&self, sender: &str, calls: &[Value]) -> String {
        let identity = format!("stigmer.ai/channel-sender-identity={sender}");
        let sender = ["--metadata", "stigmer.ai/channel-sender-kind=whatsapp_phone", "--metadata", &identity];
        self.start(&[&["receptionist", &json!(calls).to_string(), "--unattended"], &sender[..]].concat()).await
    }

    pub async fn results<const N: usize>(&self, sender: &str, calls: [Value; N]) -> [Value; N] {
        self.results_of(&self.begin(sender, &calls).await).await.try_into().unwrap()
    }

    /// Of a run that completes: each as JSON, or else as text.
    pub async fn results_of(&self, run: &str) -> Vec<Value> {
        self.completed(run).await;
        let texts = self.logged(run, "result", "text").await;
        texts.into_iter().map(|text| text.as_str().unwrap().parse().unwrap_or(text)).collect()
    }

    pub async fn bookings(&self) -> Vec<Value> {
        self.json(0, &["records", "clinic", "bookings", "--limit", "100"]).await.as_array().unwrap().clone()
    }

    pub async fn webhook(&self, channel: &str) -> String {
        format!("{}/channels/default/{channel}", self.json(0, &["up"]).await["webhooks_address"].as_str().unwrap())
    }

    /// Through the webhook. Gives the run that this has started.
    pub async fn hear(&self, id: &str, sender: &str, text: &str) -> String {
        let posting = Posting::whatsapp("messages", Posting::text_message(id, sender, text, 0));
        assert_eq!(posting.to(&self.webhook("wa").await).await.0, 200);
        self.runs().await[0]["id"].as_str().unwrap().into()
    }

    /// Newest first.
    pub async fn runs(&self) -> Vec<Value> {
        self.json(0, &["runs", "--limit", "100"]).await.as_array().unwrap().clone()
    }

    /// Waits until the run's log says this of a message, and gives that event.
    pub async fn delivery(&self, run: &str, outcome: &str) -> Value {
        let mut found = None;
        eventually("a delivery", async || {
            found = self
                .events(run)
                .await
                .into_iter()
                .find(|event| event["type"] == "delivery" && event["outcome"] == outcome);
            found.is_some()
        })
        .await;
        found.unwrap()
    }
}

impl Deref for Clinic {
    type Target = Stack;

    fn deref(&self) -> &Stack {
        &self.stack
    }
}
