//! `abide records`.

use abide_api::{ClearRecordsRequest, ListCollectionsRequest, ListRecordsRequest, list_all};
use abide_proto::json::plain;
use anyhow::Result;
use serde_json::{Map, Value, json};

use crate::{
    exit::Exit,
    globals::Globals,
    output, render,
    spreadsheet::{cell, print_row},
};

const DEFAULT_ROWS: u64 = 25;
/// The number of records to ask for at once. Each may have 64 KiB.
const PAGE_SIZE: u64 = 200;

#[derive(clap::Args)]
pub struct RecordsArgs {
    /// Without one, the collections of all
    datastore: Option<String>,
    /// Without one, the datastore's collections and their sizes
    collection: Option<String>,
    /// Print every record in full, newest first
    #[arg(long, value_name = "FORMAT", requires = "collection", conflicts_with = "json")]
    export: Option<Format>,
    /// At most this many [default: 25, or with --export all]
    #[arg(long, requires = "collection", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
    /// Delete all of the collection's records, for good
    #[arg(long, requires = "collection", conflicts_with_all = ["export", "limit"])]
    clear: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Jsonl,
    Csv,
}

pub async fn records(
    globals: &Globals,
    RecordsArgs { datastore, collection, export, limit, clear }: RecordsArgs,
) -> Result<Exit> {
    let (Some(datastore), Some(collection)) = (datastore.clone(), collection) else {
        return collections(globals, datastore).await;
    };
    let mut api = globals.api().await?;
    let org = globals.org.clone();
    if clear {
        let deleted = api.clear_records(ClearRecordsRequest { org, datastore, collection }).await?.into_inner().records;
        match globals.json {
            true => output::json(&json!({"deleted": deleted})),
            false => output::out(format_args!("{} deleted", render::count(deleted as usize, "record"))),
        }
        return Ok(Exit::Done);
    }
    let mut request = ListRecordsRequest { org, datastore, collection, limit: 0, cursor: None };
    let mut left = limit.unwrap_or(if export.is_some() { u64::MAX } else { DEFAULT_ROWS });
    let mut kept = Vec::new();
    let fields = loop {
        request.limit = left.min(PAGE_SIZE) as u32;
        let page = api.list_records(request.clone()).await?.into_inner();
        if export == Some(Format::Csv) && request.cursor.is_none() {
            print_row(page.fields.iter().cloned())?;
        }
        for json in page.records {
            let record: Map<String, Value> = serde_json::from_str(&json.text)?;
            match export {
                Some(Format::Jsonl) => output::json_line(&record),
                Some(Format::Csv) => print_row(record.values().map(cell))?,
                None => kept.push(record),
            }
            left -= 1;
        }
        request.cursor = page.next_cursor;
        if left == 0 || request.cursor.is_none() {
            break page.fields;
        }
    };
    match export {
        Some(_) => {}
        None if globals.json => output::json(&kept),
        None if kept.is_empty() => output::note("There is no record yet."),
        None => print_table(&fields, &kept),
    }
    if request.cursor.is_some() && export.is_none() {
        output::note(format_args!("These are the newest {}. Use --limit, or --export for all.", kept.len()));
    }
    Ok(Exit::Done)
}

async fn collections(globals: &Globals, datastore: Option<String>) -> Result<Exit> {
    let request = ListCollectionsRequest { org: globals.org.clone(), datastore, ..Default::default() };
    let api = globals.api().await?;
    let all = list_all!(api.list_collections(request).collections)?.into_iter();
    match all.len() {
        _ if globals.json => output::json(
            &all.map(|collection| json!({"datastore": collection.datastore, "collection": collection.name, "records": collection.records}))
                .collect::<Value>(),
        ),
        0 => output::note("There is no Datastore yet. Add one with `abide apply -f FILE`."),
        _ => output::table(
            ["DATASTORE", "COLLECTION", "RECORDS"],
            all.map(|collection| [collection.datastore, collection.name, collection.records.to_string()]),
        ),
    }
    Ok(Exit::Done)
}

/// Leaves out the timestamps, which would make the table twice as wide.
fn print_table(fields: &[String], records: &[Map<String, Value>]) {
    let shown: Vec<_> = fields.iter().filter(|field| !matches!(field.as_str(), "created_at" | "updated_at")).collect();
    let row = |record: &Map<String, Value>| {
        shown.iter().map(|field| output::excerpt(&record.get(*field).map(plain).unwrap_or_default(), 40)).collect()
    };
    output::grid(shown.iter().map(|field| field.to_uppercase()).collect(), records.iter().map(row));
}
