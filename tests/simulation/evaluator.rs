//! For tests that call dispatch themselves, and so have no worker with helper processes.

use std::future::ready;

use abide_dispatch::{Evaluation, Evaluator};
use abide_dsl::condition;
use serde_json::Value;

pub struct InProcessEvaluator;

impl Evaluator for InProcessEvaluator {
    fn holds<'a>(&'a self, code: &'a str, arguments: &'a Value) -> Evaluation<'a, Result<bool, String>> {
        Box::pin(ready(condition::compile(code).and_then(|condition| condition.holds(&arguments.to_string()))))
    }

    fn violations<'a>(&'a self, schema: &'a Value, value: &'a Value, name: &'a str) -> Evaluation<'a, Option<String>> {
        Box::pin(ready(abide_schema::violations(schema, value, name)))
    }
}
