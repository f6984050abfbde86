use std::{env, fs, path::PathBuf, process::Command};

/// The loader reads the whole table of relocations at every start, and it stays in memory. Packed, it is megabytes smaller.
const PACK_RELOCATIONS: &str = "-Wl,-z,pack-relative-relocs";

fn main() {
    let path = env::var("DEP_TEMPORALIO_PROTOS_DESCRIPTOR_PATH").expect("temporalio-protos exports its descriptors");
    println!("cargo::rustc-env=TEMPORAL_DESCRIPTORS={path}");
    if links_and_runs(PACK_RELOCATIONS) == Some(true) {
        println!("cargo::rustc-link-arg={PACK_RELOCATIONS}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}

/// Tries it on an empty program, since both the linker and the C library have to be new enough.
fn links_and_runs(link_argument: &str) -> Option<bool> {
    env::var("TARGET").ok().filter(|target| env::var("HOST").as_ref() == Ok(target))?;
    let program = PathBuf::from(env::var_os("OUT_DIR")?).join("empty");
    let source = program.with_extension("rs");
    fs::write(&source, "fn main() {}").ok()?;
    let mut rustc = Command::new(env::var_os("RUSTC")?);
    rustc.arg(source).arg("-o").arg(&program).arg(format!("-Clink-arg={link_argument}"));
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.args(env::var("CARGO_ENCODED_RUSTFLAGS").ok()?.split_terminator('\x1f'));
    Some(rustc.output().ok()?.status.success() && Command::new(program).output().ok()?.status.success())
}
