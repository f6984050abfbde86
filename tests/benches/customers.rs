//! Filtered pages of runs and a month's cost report, among 1,000 runs and among 1,000,000. Each is in a store of its own.
//!
//! All runs are from the last 30 days, each customer has 100, and hardly two of those share a row of the daily totals.
//! It runs on SQLite, and under `with-shared-store` on PostgreSQL.

use std::time::{Duration, Instant};

use abide_proto::{failure::Code, run::RunState, run_limits::Period};
use abide_rules::{
    spending::{Grouping, period_number},
    tags::Tag,
};
use abide_store::{RunFilter, SpendingQuery, Store, today};
use abide_store_tests::TestHome;
use jiff::{Timestamp, ToSpan, civil::Date, tz::Offset};
use sqlx::{AnyConnection, AssertSqlSafe};

const ORG: &str = "o";
const SMALL: i64 = 1000;
const DAYS: i64 = 30;
const DAY_MS: i64 = 86_400_000;
const AGENTS: i64 = 7;
const RUNS_OF_A_CUSTOMER: i64 = 100;
/// The tags of agents have the ids from 1, and those of customers the ids from this.
const FIRST_CUSTOMER_TAG: i64 = 100;
const ORGANIZATION_TAG: i64 = 99;
const PAGE: u32 = 20;
const PAGES: usize = 200;
const REPORTS: usize = 5;

type FilterOf = fn(customer: i64) -> RunFilter;

#[tokio::main]
async fn main() {
    let large = std::env::args().skip(1).find_map(|arg| arg.parse().ok()).unwrap_or(1_000_000);
    let mut stores = Vec::new();
    for size in [SMALL, large] {
        let began = Instant::now();
        let home = TestHome::new().await;
        let store = home.store().await;
        fill(&home, size).await;
        println!("filled {size} runs in {:.1?}", began.elapsed());
        stores.push((size, store, home));
    }

    let filters: [(&str, FilterOf); 7] = [
        ("metadata", of_customer),
        ("agent", |_| RunFilter { agent: Some("agent-3".into()), ..Default::default() }),
        ("reason", |_| RunFilter { reason: Some(Code::LoopDetected), ..Default::default() }),
        ("since and until", |_| RunFilter {
            since: Some(days_ago(20)),
            until: Some(days_ago(10)),
            ..Default::default()
        }),
        ("metadata, a later page", |id| RunFilter {
            after: Some((days_ago(15), uuid::Uuid::nil().into())),
            ..of_customer(id)
        }),
        ("metadata and agent", |id| RunFilter { agent: Some("agent-3".into()), ..of_customer(id) }),
        ("agent and state", |_| RunFilter {
            agent: Some("agent-3".into()),
            state: Some(RunState::Failed),
            ..Default::default()
        }),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut highest_ratio = 0.0_f64;
    for (name, filter_of) in filters {
        let mut times = [Vec::new(), Vec::new()];
        // The stores take turns, so that both meet the same machine.
        for turn in 0..2 * PAGES {
            let (size, store, _) = &stores[turn % 2];
            let filter = RunFilter { limit: PAGE, ..filter_of(random.i64(0..size / RUNS_OF_A_CUSTOMER)) };
            let began = Instant::now();
            let runs = store.runs(ORG, filter).await.unwrap();
            times[turn % 2].push(began.elapsed());
            assert!(runs.len() >= 14, "a page by {name} has only {} runs", runs.len());
        }
        let [among_few, among_many] = times.map(median);
        let ratio = among_many.div_duration_f64(among_few);
        println!("a page by {name}: {among_few:.1?} among {SMALL}, {among_many:.1?} among {large}; {ratio:.2} times");
        highest_ratio = highest_ratio.max(ratio);
    }

    let mut slowest = Duration::ZERO;
    for by in ["customer", "agent", "model", "day"] {
        slowest = slowest.max(time_report(&stores[1].1, by, large).await);
    }
    assert!(highest_ratio <= 2.0, "a page may take twice as long");
    assert!(slowest < Duration::from_secs(1), "a report may take a second");
}

/// Times a report of the calendar months that have the runs, and one of exactly their days. Returns the longer time.
async fn time_report(store: &Store, by: &str, size: i64) -> Duration {
    let mut medians = Vec::new();
    for first in [first_day().first_of_month(), first_day()] {
        let grouping = Grouping::parse(&[by.into()]).unwrap();
        let query = SpendingQuery { days: first..=today(), grouping, agent: None, tag: Tag::organization() };
        let mut times = Vec::new();
        for _ in 0..REPORTS {
            let began = Instant::now();
            let report = store.spending(ORG, &query).await.unwrap();
            times.push(began.elapsed());
            assert_eq!(report.rows.values().map(|totals| totals.runs).sum::<i64>(), size);
        }
        medians.push(median(times));
    }
    println!("a report by {by}: {:.1?} for whole months, {:.1?} for the last {DAYS} days", medians[0], medians[1]);
    medians[0].max(medians[1])
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

fn of_customer(id: i64) -> RunFilter {
    RunFilter { metadata: [("customer".into(), id.to_string())].into(), ..Default::default() }
}

fn first_day() -> Date {
    today() - (DAYS - 1).days()
}

fn days_ago(days: i64) -> Timestamp {
    Offset::UTC.to_timestamp((today() - days.days()).into()).unwrap()
}

async fn execute(database: &mut AnyConnection, sql: String) {
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(database).await.unwrap();
}

/// Writes the rows that runs would, without their millions of commits.
async fn fill(home: &TestHome, size: i64) {
    let database = &mut home.database().await;
    let customers = size / RUNS_OF_A_CUSTOMER;
    let (settings, id) = if home.is_on_postgres() {
        (
            "SET session_replication_role = replica; SET work_mem = '256MB'",
            "lpad(to_hex(n * 2654435761 % 4294967296), 8, '0')",
        )
    } else {
        (
            "PRAGMA foreign_keys = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -1000000",
            "printf('%08x', n * 2654435761 % 4294967296)",
        )
    };
    execute(database, settings.into()).await;

    let mut tags = vec![(ORGANIZATION_TAG, Tag::organization())];
    tags.extend((0..AGENTS).map(|agent| (1 + agent, Tag::agent(&format!("agent-{agent}")))));
    tags.extend((0..customers).map(|id| (FIRST_CUSTOMER_TAG + id, Tag::metadata("customer", &id.to_string()))));
    let row = |(id, tag): &(i64, Tag)| {
        format!(
            "({id}, '{}', {}, '{ORG}', '{}', '{}', '{}', '')",
            tag.digest(ORG),
            tag.dimension(ORG),
            tag.kind,
            tag.key,
            tag.value
        )
    };
    let own_ids = if home.is_on_postgres() { "OVERRIDING SYSTEM VALUE" } else { "" };
    execute(
        database,
        format!("INSERT INTO tags {own_ids} VALUES {}", tags.iter().map(row).collect::<Vec<_>>().join(",")),
    )
    .await;

    let periods = (0..DAYS).flat_map(|day| {
        [Period::Day, Period::Month]
            .map(|period| format!("({day}, {})", period_number(period, first_day() + day.days())))
    });
    let periods = periods.collect::<Vec<_>>().join(",");
    let start = days_ago(DAYS - 1).as_millisecond();
    let reason = r#"{"code":"LOOP_DETECTED","message":"it went in circles"}"#;
    // Each customer has one run in each round, and the rounds follow one another.
    let fill = format!(
        "CREATE TEMPORARY TABLE periods (day BIGINT, period BIGINT); INSERT INTO periods VALUES {periods};
         CREATE TEMPORARY TABLE made AS
             WITH RECURSIVE numbers (n) AS (SELECT CAST(0 AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {size})
             SELECT {id} || '-0000-4000-8000-000000000000' AS id, n % {customers} AS customer,
                 (n / {customers} + n % {customers}) % {AGENTS} AS agent, 'acme/model-' || n % 3 AS model, n % 5 = 0 AS has_failed,
                 n * {DAYS} / {size} AS day, {start} + n * {DAYS} * {DAY_MS} / {size} AS created_at
             FROM numbers;
         INSERT INTO sessions (id, org, agent, creator, metadata, lineage, context, runs)
             SELECT id, '{ORG}', 'agent-' || agent, 'ada', '{{\"customer\":\"' || customer || '\"}}', id, '', 1 FROM made;
         INSERT INTO runs (id, org, agent, session_id, turn, kind, root_id, family_id, path, state, unattended, message, pin, model,
                           input_tokens, output_tokens, cost_micros, reason, reason_code, created_by, created_at, ended_at, is_tagged)
             SELECT id, '{ORG}', 'agent-' || agent, id, 1, 'agent', id, id, '', CASE WHEN has_failed THEN 'failed' ELSE 'completed' END,
                 FALSE, '', '', model, 1000, 100, 4500, CASE WHEN has_failed THEN '{reason}' END,
                 CASE WHEN has_failed THEN 'LOOP_DETECTED' END, 'ada', created_at, created_at + 5000, TRUE FROM made;
         CREATE TEMPORARY VIEW tagged AS
             SELECT {ORGANIZATION_TAG} AS tag_id, made.* FROM made UNION ALL SELECT 1 + agent, made.* FROM made
             UNION ALL SELECT {FIRST_CUSTOMER_TAG} + customer, made.* FROM made;
         INSERT INTO run_tags SELECT id, tag_id, created_at FROM tagged ORDER BY 1, 2;
         INSERT INTO usage_totals
             SELECT t.dimension, p.period, t.id, 'agent-' || daily.agent, 'agent', daily.model, 0,
                 sum(runs), 1000 * sum(runs), 100 * sum(runs), 0, 4500 * sum(runs), 0, 0
             FROM (SELECT day, tag_id, agent, model, count(*) AS runs FROM tagged GROUP BY 1, 2, 3, 4) daily
             JOIN tags t ON t.id = daily.tag_id JOIN periods p ON p.day = daily.day GROUP BY 1, 2, 3, 4, 6 ORDER BY 1, 2, 3, 4, 6"
    );
    execute(database, fill).await;
    // PostgreSQL does this by itself in time. A worker's SQLite has no statistics.
    if home.is_on_postgres() {
        execute(database, "VACUUM ANALYZE".into()).await;
    }
}
