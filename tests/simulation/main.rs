//! The real machine, gate, dispatch and ledger rules, under seeded faults and with no server. Temporal, the store's
//! tables, the model, the tool server and the person are played here.
//!
//! `SEED=n cargo test --workspace --test e2e one_seed` runs one again.

mod activities;
mod forest;
mod scheduler;
mod store;
mod trees;
mod world;

use world::Sabotage;

/// How the run ended up, or what went wrong.
fn simulate(seed: u64, sabotage: Option<Sabotage>) -> Result<String, String> {
    scheduler::Scheduler::new(seed, sabotage).run().map_err(|fault| format!("seed {seed}: {fault}"))
}

#[test]
fn ten_thousand_runs_keep_every_invariant() {
    let mut ends = std::collections::BTreeMap::<_, u32>::new();
    for seed in 0..10_000 {
        *ends.entry(simulate(seed, None).unwrap()).or_default() += 1;
    }
    eprintln!("{ends:?}");
    let expected =
        ["Cancelled", "Completed", "Failed(BudgetExceeded)", "waits for a resolution", "waits for an approval"];
    assert!(expected.iter().all(|end| ends.get(*end) > Some(&20)), "the faults no longer reach everything: {ends:?}");
}

#[test]
fn one_seed_ends_the_same_way_each_time() {
    let seed = std::env::var("SEED").map_or(7, |seed| seed.parse().unwrap());
    assert_eq!(simulate(seed, None).unwrap(), simulate(seed, None).unwrap());
}

#[test]
fn each_check_fails_once_its_guard_is_off() {
    for (sabotage, complaint) in [
        (Sabotage::Ledger, "was sent twice"),
        (Sabotage::Gate, "ran unapproved"),
        (Sabotage::FirstResultStands, "has two results"),
        (Sabotage::Budget, "after the budget"),
        (Sabotage::Outbox, "names nothing that it waits for"),
    ] {
        let caught =
            (0..2000).filter_map(|seed| simulate(seed, Some(sabotage)).err()).find(|fault| fault.contains(complaint));
        assert!(caught.is_some(), "{sabotage:?} went unnoticed");
    }
}

#[test]
fn two_thousand_trees_show_each_wait_on_every_ancestor_and_end() {
    let mut ends = std::collections::BTreeMap::<_, u32>::new();
    for seed in 0..2000 {
        *ends.entry(trees::simulate(seed, true).unwrap_or_else(|fault| panic!("seed {seed}: {fault}"))).or_default() +=
            1;
    }
    eprintln!("{ends:?}");
    let expected = ["Completed", "Failed(TaskFailed)", "Cancelled", "waits for a grandchild"];
    assert!(expected.iter().all(|end| ends.get(*end) > Some(&20)), "the faults no longer reach everything: {ends:?}");
}

#[test]
fn a_tree_goes_wrong_once_late_reports_count() {
    assert!((0..2000).filter_map(|seed| trees::simulate(seed, false).err()).any(|fault| fault.contains("shows")));
}
