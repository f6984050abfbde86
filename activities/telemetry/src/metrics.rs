//! What this worker counts. `docs/telemetry.md` explains each.

use std::sync::LazyLock;

use prometheus::{CounterVec, GaugeVec, HistogramOpts, HistogramVec, Opts, Registry, TextEncoder, core::Collector};

const BUCKETS: [f64; 13] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];

static REGISTRY: LazyLock<Registry> = LazyLock::new(Registry::new);

pub static RUNS_ENDED: LazyLock<CounterVec> =
    LazyLock::new(|| counter("abide_runs_ended_total", "Runs that this worker has closed", &["state"]));
pub static TOKENS: LazyLock<CounterVec> =
    LazyLock::new(|| counter("abide_tokens_total", "Tokens of model calls", &["model", "direction"]));
pub static COST: LazyLock<CounterVec> =
    LazyLock::new(|| counter("abide_cost_dollars_total", "The cost of model calls whose price is known", &["model"]));
pub static API_CALLS: LazyLock<CounterVec> =
    LazyLock::new(|| counter("abide_api_calls_total", "Calls of the API", &["rpc", "code"]));
pub static STEP_SECONDS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let options =
        HistogramOpts::new("abide_step_seconds", "How long model calls and tool calls take").buckets(BUCKETS.into());
    registered(HistogramVec::new(options, &["kind", "outcome"]))
});

fn counter(name: &str, help: &str, labels: &[&str]) -> CounterVec {
    registered(CounterVec::new(Opts::new(name, help), labels))
}

fn registered<C: Collector + Clone + 'static>(collector: prometheus::Result<C>) -> C {
    let collector = collector.expect("the metric's name and labels are valid");
    REGISTRY.register(Box::new(collector.clone())).expect("the metric's name is unique");
    collector
}

/// One answer to Prometheus: the counters, and gauges that are read for it.
#[derive(Default)]
pub struct Scrape(Registry);

impl Scrape {
    pub fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> GaugeVec {
        let gauges = GaugeVec::new(Opts::new(name, help), labels).expect("the metric's name and labels are valid");
        self.0.register(Box::new(gauges.clone())).expect("the metric's name is unique");
        gauges
    }

    pub fn gauge(&self, name: &str, help: &str, value: f64) {
        self.gauges(name, help, &[]).with_label_values::<&str>(&[]).set(value);
    }

    pub fn text(&self) -> String {
        TextEncoder::new().encode_to_string(&[self.0.gather(), REGISTRY.gather()].concat()).unwrap_or_default()
    }
}
