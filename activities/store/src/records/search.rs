//! Turns filters into a statement. Its text comes from this file alone: fields and keys are parameters.

use abide_documents::records::{
    Record,
    query::{Direction, Filter, Op, OrderBy},
};
use abide_rules::records::constraint::{Constraints, MAX_CANDIDATES};

use super::Datastore;
use crate::{
    Result, from_json,
    sql::{self, Query, QueryTarget, Row},
};

/// The records of one collection that pass some filters.
pub(super) struct Selection<'a> {
    collection: i64,
    filters: &'a [Filter],
    /// The field whose keys are read first.
    lead: Option<&'a str>,
    before: Option<i64>,
}

impl<'a> Selection<'a> {
    /// No engine's statistics know one field from another here. So each field's filters are tried, and the narrowest leads.
    pub async fn of(mut db: QueryTarget<'_>, collection: i64, filters: &'a [Filter]) -> Result<Self> {
        let mut candidates: Vec<_> = filters.iter().filter(|filter| needs_a_value(filter)).collect();
        candidates.sort_by_key(|filter| (filter.op != Op::Eq, filter.field == "created_by", &filter.field));
        candidates.dedup_by_key(|filter| &filter.field);
        let lead = candidates.first().map(|filter| filter.field.as_str());
        let mut selection = Self { collection, filters, lead, before: None };
        if candidates.len() <= 1 {
            return Ok(selection);
        }
        let mut fewest = i64::from(MAX_CANDIDATES);
        for Filter { field, .. } in candidates {
            let probe =
                sql::query_scalar("SELECT count(*) FROM (SELECT 1 FROM record_keys k WHERE k.collection_id = $1");
            let probe = selection.keys_of(probe.bind(collection), field).push_bind(" LIMIT ", fewest).push(") probe");
            let count: i64 = probe.fetch_one(db.reborrow()).await?;
            if count < fewest {
                selection.lead = Some(field.as_str());
                fewest = count;
            }
            if fewest <= 1 {
                break;
            }
        }
        Ok(selection)
    }

    pub fn before(self, seq: i64) -> Self {
        Self { before: Some(seq), ..self }
    }

    pub async fn count(&self, db: QueryTarget<'_>) -> Result<u64> {
        Ok(self.narrow(sql::query_scalar::<i64>("SELECT count(*)")).fetch_one(db).await? as u64)
    }

    pub async fn page(
        &self,
        db: QueryTarget<'_>,
        order: Option<&OrderBy>,
        limit: u32,
        offset: u32,
    ) -> Result<Vec<(i64, Record)>> {
        let mut select = self.narrow(sql::query_as("SELECT r.seq, r.content")).push(" ORDER BY ");
        if let Some(OrderBy { field, direction }) = order {
            select = select
                .push_bind("(SELECT key FROM record_keys WHERE seq = r.seq AND collection_id = $1 AND field = ", field)
                .push(if *direction == Direction::Asc { ") ASC NULLS LAST, " } else { ") DESC NULLS LAST, " });
        }
        let select = select.push_bind("r.seq DESC LIMIT ", i64::from(limit)).push_bind(" OFFSET ", i64::from(offset));
        let rows: Vec<(i64, String)> = select.fetch_all(db).await?;
        rows.into_iter().map(|(seq, json)| Ok((seq, from_json(json)?))).collect()
    }

    fn narrow<R: Row, T>(&self, select: Query<R, T>) -> Query<R, T> {
        let select = select.bind(self.collection);
        let mut select = match self.lead {
            // To SQLite, CROSS JOIN says which table comes first.
            Some(field) => self.keys_of(
                select.push(
                    " FROM record_keys k CROSS JOIN records r WHERE k.collection_id = $1 AND r.collection_id = $1 AND r.seq = k.seq",
                ),
                field,
            ),
            None => select.push(" FROM records r WHERE r.collection_id = $1"),
        };
        for filter in self.filters.iter().filter(|filter| !needs_a_value(filter) || self.lead != Some(&filter.field)) {
            let within = "(SELECT 1 FROM record_keys k WHERE k.seq = r.seq AND k.collection_id = $1 AND k.field = ";
            select = select.push(if needs_a_value(filter) { " AND EXISTS " } else { " AND NOT EXISTS " });
            // Without the OFFSET, PostgreSQL makes a join of it, and may read every key of a common value.
            select = compare(select.push_bind(within, &filter.field), filter).push(" LIMIT 1 OFFSET 0)");
        }
        match self.before {
            Some(seq) => select.push_bind(" AND r.seq < ", seq),
            None => select,
        }
    }

    fn keys_of<R: Row, T>(&self, select: Query<R, T>, field: &str) -> Query<R, T> {
        let own = self.filters.iter().filter(|filter| filter.field == field && needs_a_value(filter));
        own.fold(select.push_bind(" AND k.field = ", field), compare)
    }
}

/// The others are the negations of `eq`, `in` and `not_null`, so an empty field passes them.
fn needs_a_value(filter: &Filter) -> bool {
    !matches!(filter.op, Op::Neq | Op::NotIn | Op::IsNull)
}

fn compare<R: Row, T>(select: Query<R, T>, Filter { op, keys, .. }: &Filter) -> Query<R, T> {
    let test = match op {
        Op::IsNull | Op::NotNull => return select,
        Op::Eq | Op::Neq => " AND k.key = (",
        Op::In | Op::NotIn => " AND k.key IN (",
        Op::Gt => " AND k.key > (",
        Op::Gte => " AND k.key >= (",
        Op::Lt => " AND k.key < (",
        Op::Lte => " AND k.key <= (",
    };
    let lead_ins = [test].into_iter().chain(std::iter::repeat(", "));
    lead_ins.zip(keys).fold(select, |select, (lead_in, key)| select.push_bind(lead_in, key)).push(")")
}

/// The inner error says which constraint the record breaks.
pub(super) async fn check_constraints(
    mut db: QueryTarget<'_>,
    datastore: &Datastore,
    constraints: &Constraints<'_>,
    record: &Record,
) -> Result<Result<(), String>> {
    let check = constraints.check(record);
    let searches = match check.searches() {
        Ok(searches) => searches,
        Err(why) => return Ok(Err(why)),
    };
    for search in searches {
        let collection = datastore.collection_id(db.reborrow(), &search.collection.name).await?;
        let selection = Selection::of(db.reborrow(), collection, &search.filters).await?;
        let found = selection.page(db.reborrow(), None, search.limit(), 0).await?;
        if let broken @ Err(_) = check.conclude(&search, found.into_iter().map(|(_, record)| record).collect()) {
            return Ok(broken);
        }
    }
    Ok(Ok(()))
}
