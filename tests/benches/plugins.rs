//! Refuses hostile zips against the clock, and installs every plugin that the given marketplaces hold themselves.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{Cursor, Write},
    path::Path,
    time::Instant,
};

use abide_plugin::marketplace;
use abide_tests::{Output, Stack};
use serde_json::Value;
use zip::{ZipWriter, write::SimpleFileOptions};

fn zip(name: &str, megabytes: usize, link: Option<&str>) -> Vec<u8> {
    let (mut zip, zeros) = (ZipWriter::new(Cursor::new(Vec::new())), vec![0; 1 << 20]);
    match link {
        Some(target) => zip.add_symlink(name, target, SimpleFileOptions::DEFAULT).unwrap(),
        None => zip.start_file(name, SimpleFileOptions::DEFAULT).unwrap(),
    }
    (0..megabytes).for_each(|_| zip.write_all(&zeros).unwrap());
    zip.finish().unwrap().into_inner()
}

/// Has its index say that its one file has this size.
fn claiming(mut zip: Vec<u8>, size: u32) -> Vec<u8> {
    let record = zip.windows(4).rposition(|mark| mark == b"PK\x01\x02").unwrap();
    zip[record + 24..record + 28].copy_from_slice(&size.to_le_bytes());
    zip
}

async fn refuse(stack: &Stack, what: &str, zip: Vec<u8>) {
    stack.write("hostile.zip", zip);
    let (began, push) = (Instant::now(), stack.spawn(&["plugin", "push", "hostile.zip"]));
    let (status, mut peak) = (format!("/proc/{}/status", push.id().unwrap()), 0);
    let high_water = || {
        fs::read_to_string(&status)
            .ok()?
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.trim().trim_end_matches(" kB").parse().ok())
    };
    while let Some::<u64>(kilobytes) = high_water() {
        peak = kilobytes;
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    }
    assert!(Output::of(push).await.exits(1).stderr.contains("is refused"));
    println!("{what:36}{:8} ms{:6} MB", began.elapsed().as_millis(), peak / 1000);
}

#[tokio::main]
async fn main() {
    let (stack, bomb) = (Stack::new(env!("CARGO_BIN_EXE_abide-under-test")).await, zip("big", 1000, None));
    refuse(&stack, "1,000 MiB", bomb.clone()).await;
    refuse(&stack, "1,000 MiB that claim to be 1", claiming(bomb.clone(), 1 << 20)).await;
    refuse(&stack, "1,000 MiB that claim to be 499", claiming(bomb, 499 << 20)).await;
    for (what, name, link) in
        [("a path with ..", "../x", None), ("an absolute path", "/x", None), ("a link that leaves", "x", Some("../y"))]
    {
        refuse(&stack, what, zip(name, 0, link)).await;
    }

    let mut warnings = BTreeMap::<String, u32>::new();
    for top in std::env::args().skip(1).filter(|arg| !arg.starts_with('-')) {
        let read = |path: &str| fs::read(Path::new(&top).join(path)).ok();
        let lists = abide_plugin::MARKETPLACE_FILES
            .into_iter()
            .filter_map(read)
            .map(|list| serde_json::from_slice::<Value>(&list).unwrap());
        let names: BTreeSet<_> = lists
            .flat_map(|list| list["plugins"].as_array().unwrap().clone())
            .map(|entry| entry["name"].as_str().unwrap().to_owned())
            .collect();
        let own: Vec<_> = names
            .iter()
            .filter(|name| marketplace::find(read, name).is_ok_and(|(_, place)| place.repository.is_none()))
            .collect();
        let mut installed = 0;
        for name in &own {
            let pushed = stack
                .abide(&["plugin", "push", name, "--marketplace", &top, "--org", &format!("{top}/{name}"), "--json"])
                .await;
            installed += usize::from(pushed.code == 0);
            eprint!("{}", pushed.stderr);
            for warning in pushed.json()["warnings"].as_array().into_iter().flatten() {
                *warnings.entry(warning["kind"].as_str().unwrap().into()).or_default() += 1;
            }
        }
        println!("{top}: {installed} of {} installed", own.len());
    }
    println!("warnings: {warnings:?}");
}
