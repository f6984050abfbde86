//! A datastore's values, and the CEL of its constraints.

use std::sync::LazyLock;

use abide_documents::{
    Collection,
    records::{
        Record, key,
        query::{Filter, Op},
        rule::{Rule, RuleContext, RuleScope},
    },
};
use serde_json::{from_str, from_value, json};

static COLLECTION: LazyLock<Collection> = LazyLock::new(|| {
    let types = ["string", "integer", "number", "bool", "timestamp", "date", "time", "json"];
    let fields = types.map(|kind| json!({"name": format!("a_{kind}"), "type": kind}));
    from_value(json!({"name": "c", "fields": fields})).expect("it is a collection")
});

/// A `where`, and the fields of `this` and `that`. A record that fits has to be among those that the index is asked for.
pub fn records(bytes: &[u8]) {
    let [source, this, that] = &crate::inputs(bytes)[..] else { return };
    let (Some(this), Some(that)) = (record(this), record(that)) else { return };
    let Ok(rule) = Rule::compile(source, RuleScope { this: &COLLECTION, that: Some(&COLLECTION) }) else { return };
    let scene = RuleContext::new(&COLLECTION, &this, "America/New_York");
    let filters = rule.index_filters(&scene, &COLLECTION);
    if rule.holds(&scene, Some((&COLLECTION, &that))) == Ok(true) {
        assert!(filters.iter().all(|filter| passes(&that, filter)), "{filters:?} leave out {that:?}");
    }
}

fn record(fields: &str) -> Option<Record> {
    Record::new(&COLLECTION, &from_str(fields).ok()?, "id".into(), "owner", Default::default()).ok()
}

/// As the store's index judges it.
fn passes(record: &Record, Filter { field, op, keys }: &Filter) -> bool {
    let value = record.get(field);
    let order = key(value).cmp(&keys[0]);
    !value.is_null()
        && match op {
            Op::Eq => order.is_eq(),
            Op::Lt => order.is_lt(),
            Op::Lte => order.is_le(),
            Op::Gt => order.is_gt(),
            Op::Gte => order.is_ge(),
            _ => unreachable!("a constraint narrows by comparisons alone"),
        }
}
