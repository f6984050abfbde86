//! Rotates the key: every secret at rest is encrypted anew with the first.

use abide_dispatch::mcp_store::ServerKey;
use abide_proto::id::CallId;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

use crate::{Error, Result, Store, seal::DIGEST_KEY, sql};

/// A column of sealed values.
struct Sealed {
    table: &'static str,
    column: &'static str,
    /// An indexed column that finds the row.
    key: &'static str,
    /// Two more text columns, which together with the key say what the value is bound to.
    more: &'static str,
    owner: fn([String; 3]) -> Option<String>,
}

const fn by(table: &'static str, column: &'static str, key: &'static str) -> Sealed {
    Sealed { table, column, key, more: "'', ''", owner: |[key, ..]| Some(key) }
}

const SEALED: [Sealed; 11] = [
    by("operations", "keyed_request", "id"),
    by("resources", "secrets", "id"),
    by("runs", "variables", "id"),
    by("runs", "notify", "id"),
    by("questions", "answer", "id"),
    by("pending_logins", "sealed", "id"),
    by("connects", "request", "id"),
    by("notifications", "target", "id"),
    by("plugin_versions", "bundle", "plugin_id"),
    Sealed {
        more: "server, ''",
        owner: |[org, slug, _]| Some(ServerKey { org, slug }.owner()),
        ..by("logins", "sealed", "org")
    },
    Sealed {
        more: "CAST(step AS TEXT), CAST(ordinal AS TEXT)",
        owner: |[run, step, index]| {
            Some(
                CallId { run: run.parse().ok()?, step: step.parse().ok()?, index: index.parse().ok()? }
                    .operation()
                    .to_string(),
            )
        },
        ..by("calls", "continuation", "run_id")
    },
];

impl Store {
    /// Returns how many values had another key. Workers may go on meanwhile, and a value that one of them changes is left
    /// alone.
    pub async fn reseal(&self) -> Result<u64> {
        let mut count = 0;
        for Sealed { table, column, key, more, owner } in SEALED {
            let select =
                format!("SELECT {key}, {more}, {column} FROM {table} WHERE substr({column}, 1, 4) <> $1 LIMIT 100");
            loop {
                let select = sql::composed(select.clone()).bind(self.key.current_id().to_vec());
                let rows: Vec<(String, String, String, Vec<u8>)> = select.fetch_all(&self.db.read).await?;
                if rows.is_empty() {
                    break;
                }
                for (id, second, third, old) in rows {
                    let owner =
                        owner([id.clone(), second, third]).ok_or(Error::Corrupt(format!("a row of {table}")))?;
                    let new = self.key.seal(&owner, &self.key.open::<Value>(&owner, &old)?);
                    let update = sql::composed::<()>(format!(
                        "UPDATE {table} SET {column} = $3 WHERE {key} = $1 AND {column} = $2"
                    ));
                    count += update.bind(id).bind(old).bind(new).execute(&self.db.write).await?.rows_affected();
                }
            }
        }
        let old =
            self.setting(DIGEST_KEY).await?.and_then(|text| BASE64_STANDARD.decode(text).ok()).unwrap_or_default();
        if !old.starts_with(self.key.current_id()) {
            let new = self.key.seal(DIGEST_KEY, &self.key.open::<Value>(DIGEST_KEY, &old)?);
            self.set_setting(DIGEST_KEY, &BASE64_STANDARD.encode(new)).await?;
            count += 1;
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_sealed_column_is_rotated() {
        let schema = include_str!("../migrations/0001_initial.sql");
        // Later migrations have added these.
        let mut found = vec![("operations", "keyed_request"), ("pending_logins", "sealed")];
        for table in schema.split("CREATE TABLE ").skip(1).filter(|table| !table.starts_with("contents")) {
            let columns = table.lines().filter_map(|line| line.trim().split_once(" BLOB"));
            found.extend(columns.map(|(column, _)| (table.split(' ').next().unwrap(), column)));
        }
        let mut known = super::SEALED.map(|sealed| (sealed.table, sealed.column));
        known.sort();
        found.sort();
        assert_eq!(found, known);
    }
}
