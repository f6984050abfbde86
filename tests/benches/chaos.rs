//! Takes the number of faults, a seed, and the word `cluster`, each if you like.

use abide_tests::chaos::{Storm, weather};

#[tokio::main]
async fn main() {
    let (mut numbers, cluster) =
        (std::env::args().filter_map(|arg| arg.parse().ok()), std::env::args().any(|arg| arg == "cluster"));
    let (faults, seed) = (numbers.next().unwrap_or(1000), numbers.next().unwrap_or(1));
    let (runs, writes_a_run) = if cluster { (200, 10) } else { (0, 20) };
    weather(env!("CARGO_BIN_EXE_abide-under-test"), Storm { cluster, faults, runs, writes_a_run, seed }).await;
}
