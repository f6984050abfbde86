//! A lookup by a unique field among 1,000 records, and among 1,000,000. Each is in a store of its own.

use std::time::{Duration, Instant};

use abide_documents::records::{
    Record, key,
    query::{Filter, Op, Query},
};
use abide_store_tests::RecordWriter;
use abide_tests::Stack;
use serde_json::json;
use sqlx::{AssertSqlSafe, Connection};

const LOOKUPS: usize = 5000;
const DATASTORE: &str = "{kind: Datastore, metadata: {name: crm}, spec: {authorization: {roles: [staff], default_role: staff}, collections: [{
    name: customers, fields: [{name: email, type: string}, {name: plan, type: string}], grants: [{role: staff, verbs: [read, insert]}],
    uniques: [{name: one_each, fields: [email], message: taken}]}]}}";

#[tokio::main]
async fn main() {
    let large = std::env::args().skip(1).find_map(|arg| arg.parse().ok()).unwrap_or(1_000_000);
    let mut stores = Vec::new();
    for size in [1000, large] {
        let stack = Stack::new(env!("CARGO_BIN_EXE_abide-under-test")).await;
        let writer = RecordWriter::new(stack.store().await, DATASTORE).await;
        fill(&stack, &writer, size).await;
        stores.push((size, writer.datastore().await, writer, stack));
    }
    let mut random = fastrand::Rng::with_seed(1);
    for (name, is_own) in [("by email", false), ("by email, with scope `own`", true)] {
        let mut times = [Vec::new(), Vec::new()];
        // In turns, so that both meet the same machine.
        for turn in 0..2 * LOOKUPS {
            let (size, datastore, writer, _) = &stores[turn % 2];
            let mut filters = vec![Filter::new("email", Op::Eq, &email(random.usize(..size)).into())];
            filters.extend(is_own.then(|| Filter::new("created_by", Op::Eq, &"stigmer_user:ada".into())));
            let (query, began) = (Query { filters, order: None, limit: 25, offset: 0 }, Instant::now());
            let (_, total) = writer.store.find_records(datastore, "customers", &query).await.unwrap();
            times[turn % 2].push(began.elapsed());
            assert_eq!(total, 1);
        }
        assert!(report(name, times, large) <= 2.0, "a lookup may take twice as long");
    }
    let mut times = [Vec::new(), Vec::new()];
    for turn in 0..400 {
        let (_, datastore, writer, _) = &stores[turn % 2];
        let (call, began) = (writer.call(json!({"email": email(large + turn)})).await, Instant::now());
        assert_ne!(writer.insert(datastore, &call).await.unwrap(), "taken");
        times[turn % 2].push(began.elapsed());
    }
    report("an insert", times, large);
}

fn report(name: &str, times: [Vec<Duration>; 2], size: usize) -> f64 {
    let [small, large] = times.map(|mut times| {
        times.sort();
        times[times.len() / 2]
    });
    let ratio = large.div_duration_f64(small);
    println!("{name}: {small:.1?} among 1000, {large:.1?} among {size}; {ratio:.2} times");
    ratio
}

/// Scattered over the index.
fn email(n: usize) -> String {
    format!("{:08x}@example.com", (n as u32).wrapping_mul(2_654_435_761))
}

/// Writes the rows that inserts would, without their million commits.
async fn fill(stack: &Stack, writer: &RecordWriter, size: usize) {
    let (datastore, mut database) = (writer.datastore().await, stack.database().await);
    for first in (0..size).step_by(50_000) {
        let mut tx = database.begin().await.unwrap();
        for batch in (first..size.min(first + 50_000)).step_by(500) {
            let (mut records, mut keys) = (Vec::new(), Vec::new());
            for n in batch..size.min(batch + 500) {
                let (given, id) = (json!({"email": email(n), "plan": "free"}), uuid::Uuid::new_v4().to_string());
                let (collection, now) = (&datastore.spec.collections[0], jiff::Timestamp::now());
                let record = Record::new(collection, given.as_object().unwrap(), id, "stigmer_user:ada", now).unwrap();
                keys.extend(
                    record.fields().map(|(field, value)| format!("(1, '{field}', '{}', {})", key(value), n + 1)),
                );
                records.push(format!("(1, {}, '{}')", n + 1, json!(record)));
            }
            let insert = format!(
                "INSERT INTO records VALUES {}; INSERT INTO record_keys VALUES {}",
                records.join(","),
                keys.join(",")
            );
            sqlx::raw_sql(AssertSqlSafe(insert)).execute(&mut *tx).await.unwrap();
        }
        tx.commit().await.unwrap();
    }
}
