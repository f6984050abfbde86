//! The demo's MCP server. Like most real ones, it refunds as often as it is asked to.

use std::{io::Write, path::Path, time::Duration};

use anyhow::Result;
use rmcp::{ServerHandler, ServiceExt, handler::server::wrapper::Parameters, tool, tool_handler, tool_router};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// The shop's own record, in its working folder: one line for each refund.
const RECORD: &str = "refunds.jsonl";

#[derive(Deserialize, JsonSchema)]
struct Order {
    /// The order's number.
    order: u32,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Refund {
    /// The order's number.
    pub order: u32,
    /// In dollars.
    pub amount: f64,
}

#[derive(Clone)]
struct Shop;

#[tool_router]
impl Shop {
    #[tool(description = "Look up an order.", annotations(read_only_hint = true))]
    fn find_order(&self, Parameters(Order { order }): Parameters<Order>) -> Result<String, String> {
        match order {
            1042 => Ok(json!({"order": order, "item": "teapot", "paid": 42, "delivery": "arrived broken"}).to_string()),
            _ => Err(format!("There is no order {order}.")),
        }
    }

    #[tool(description = "List the refunds that have been paid for an order.", annotations(read_only_hint = true))]
    fn list_refunds(&self, Parameters(Order { order }): Parameters<Order>) -> String {
        json!(refunds(Path::new(".")).into_iter().filter(|refund| refund.order == order).collect::<Vec<_>>())
            .to_string()
    }

    #[tool(description = "Pay money back to the customer.", annotations(read_only_hint = false))]
    async fn refund(&self, Parameters(refund): Parameters<Refund>) -> Result<String, String> {
        let pay = || {
            let mut record = std::fs::OpenOptions::new().create(true).append(true).open(RECORD)?;
            record.write_all(format!("{}\n", json!(refund)).as_bytes())?;
            record.sync_all()
        };
        pay().map_err(|error| format!("The refund could not be recorded: {error}"))?;
        // The money has moved, and the caller does not know yet. This is the moment that the demo is about.
        let delay = crate::env("SHOP_REPLY_SECONDS").and_then(|seconds| seconds.parse().ok());
        tokio::time::sleep(Duration::from_secs(delay.unwrap_or(0))).await;
        Ok(format!("Refunded ${:.2} for order {}.", refund.amount, refund.order))
    }
}

#[tool_handler]
impl ServerHandler for Shop {}

pub async fn serve() -> Result<()> {
    Shop.serve(rmcp::transport::stdio()).await?.waiting().await?;
    Ok(())
}

pub fn refunds(folder: &Path) -> Vec<Refund> {
    let record = std::fs::read_to_string(folder.join(RECORD)).unwrap_or_default();
    record.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}
