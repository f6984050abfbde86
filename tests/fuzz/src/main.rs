//! The target that FUZZ_TARGET names, under libFuzzer. `tests/fuzz/run` builds and runs it.

#![no_main]

use std::sync::LazyLock;

use abide_fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|(name, _)| *name == wanted).expect("FUZZ_TARGET names a folder of tests/fuzz/seeds").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
