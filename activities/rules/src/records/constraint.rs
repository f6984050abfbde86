//! A collection's constraints. What one needs to know of other records, it asks a store for as a [`Search`].

use abide_documents::{
    Check, Collection, DatastoreSpec, Field, Relation, Unique,
    records::{
        Record,
        query::{Filter, Op},
        rule::{Rule, RuleContext, RuleScope},
    },
};

/// How many other records one constraint may look at. Other writes wait meanwhile.
pub const MAX_CANDIDATES: u32 = 5000;

/// A collection's constraints, compiled, in the order in which they are checked.
pub struct Constraints<'a> {
    pub collection: &'a Collection,
    datastore: &'a DatastoreSpec,
    all: Vec<Constraint<'a>>,
}

struct Constraint<'a> {
    name: &'a str,
    message: &'a str,
    when: Option<Rule>,
    test: Test<'a>,
}

enum Test<'a> {
    Check(Rule),
    Relation { that: &'a Collection, fits: Rule, wanted: bool },
    Unique(&'a Unique),
}

/// A constraint that depends on the other records that pass these filters.
pub struct Search<'a> {
    pub collection: &'a Collection,
    pub filters: Vec<Filter>,
    constraint: &'a Constraint<'a>,
}

/// The check of one record against the constraints.
pub struct RecordCheck<'a> {
    constraints: &'a Constraints<'a>,
    record: &'a Record,
}

impl<'a> Constraints<'a> {
    pub fn of(datastore: &'a DatastoreSpec, this: &'a Collection) -> Result<Self, String> {
        let rule = |source: &str, that| Rule::compile(source, RuleScope { this, that });
        let guard = |when: &Option<String>| when.as_deref().map(|when| rule(when, None)).transpose();
        let mut all = Vec::new();
        for Check { name, expression, when, message } in &this.checks {
            all.push(Constraint { name, message, when: guard(when)?, test: Test::Check(rule(expression, None)?) });
        }
        for (relations, wanted) in [(&this.exists, true), (&this.not_exists, false)] {
            for Relation { name, collection, fits, when, message } in relations {
                let that = datastore.collection(collection)?;
                let test = Test::Relation { that, fits: rule(fits, Some(that))?, wanted };
                all.push(Constraint { name, message, when: guard(when)?, test });
            }
        }
        for unique @ Unique { name, message, .. } in &this.uniques {
            all.push(Constraint { name, message, when: None, test: Test::Unique(unique) });
        }
        Ok(Self { collection: this, datastore, all })
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Drops the constraints that the collection had before, whatever their names and messages were.
    pub fn new_since(mut self, before: &DatastoreSpec) -> Self {
        let now = self.collection;
        let Ok(old) = before.collection(&now.name) else { return self };
        let keeps_types = |old: &Collection| {
            let retyped = |field: &Field| old.field(&field.name).is_ok_and(|old| old.kind != field.kind);
            !self.datastore.collection(&old.name).is_ok_and(|new| new.fields.iter().any(retyped))
        };
        let means_the_same = before.zone() == self.datastore.zone() && before.collections.iter().all(keeps_types);
        let relations = |new: &'a [Relation], old: &[Relation]| -> Vec<&'a String> {
            let had = |new: &&Relation| {
                old.iter().any(|old| (&old.collection, &old.fits, &old.when) == (&new.collection, &new.fits, &new.when))
            };
            new.iter().filter(had).map(|new| &new.name).collect()
        };
        let checks = now
            .checks
            .iter()
            .filter(|new| old.checks.iter().any(|old| (&old.expression, &old.when) == (&new.expression, &new.when)));
        let uniques = now
            .uniques
            .iter()
            .filter(|new| old.uniques.iter().any(|old| (&old.fields, &old.among) == (&new.fields, &new.among)));
        let in_cel = (checks.map(|check| &check.name))
            .chain(relations(&now.exists, &old.exists))
            .chain(relations(&now.not_exists, &old.not_exists));
        let mut had: Vec<_> = uniques.map(|unique| &unique.name).collect();
        if means_the_same {
            had.extend(in_cel);
        }
        self.all.retain(|constraint| had.iter().all(|name| *name != constraint.name));
        self
    }

    pub fn check(&'a self, record: &'a Record) -> RecordCheck<'a> {
        RecordCheck { constraints: self, record }
    }
}

impl<'a> RecordCheck<'a> {
    /// Checks what the record alone decides, and returns the searches for the rest. An error is for the model, in the author's words.
    pub fn searches(&self) -> Result<Vec<Search<'a>>, String> {
        let scene = self.scene();
        let mut searches = Vec::new();
        for constraint in &self.constraints.all {
            let holds = |rule: &Rule| rule.holds(&scene, None).map_err(|why| constraint.undecided(&why));
            if !constraint.when.as_ref().map_or(Ok(true), holds)? {
                continue;
            }
            let (collection, filters) = match &constraint.test {
                Test::Check(rule) if holds(rule)? => continue,
                Test::Check(_) => return Err(constraint.message.into()),
                Test::Relation { that, fits, .. } => (*that, fits.index_filters(&scene, that)),
                Test::Unique(unique) => match self.duplicate_filters(unique) {
                    Some(filters) => (self.constraints.collection, filters),
                    None => continue,
                },
            };
            searches.push(Search { collection, filters, constraint });
        }
        Ok(searches)
    }

    /// `found` are up to [`Search::limit`] of the records that pass its filters.
    pub fn conclude(&self, search: &Search<'_>, found: Vec<Record>) -> Result<(), String> {
        let constraint = search.constraint;
        let mut others = found.iter().filter(|other| other.id() != self.record.id());
        let Test::Relation { that, fits, wanted } = &constraint.test else {
            return others.next().map_or(Ok(()), |_| Err(constraint.message.into()));
        };
        let too_many = || format!("it would have to look at over {MAX_CANDIDATES} records");
        let scene = self.scene();
        let mut doubt = (found.len() >= search.limit() as usize).then(too_many);
        // As in CEL's own `exists`, one record that fits settles it, whatever the others are.
        let is_found = others.any(|other| {
            fits.holds(&scene, Some((that, other))).unwrap_or_else(|why| {
                doubt.get_or_insert(why);
                false
            })
        });
        match doubt {
            Some(why) if !is_found => Err(constraint.undecided(&why)),
            _ if is_found == *wanted => Ok(()),
            _ => Err(constraint.message.into()),
        }
    }

    fn scene(&self) -> RuleContext {
        RuleContext::new(self.constraints.collection, self.record, self.constraints.datastore.zone())
    }

    /// Returns the filters that find the records it would duplicate, or None if the constraint does not apply to it.
    fn duplicate_filters(&self, Unique { fields, among, .. }: &Unique) -> Option<Vec<Filter>> {
        let same = |field: &str| {
            Some(self.record.get(field)).filter(|value| !value.is_null()).map(|value| Filter::new(field, Op::Eq, value))
        };
        let mut filters = fields.iter().map(|field| same(field)).collect::<Option<Vec<_>>>()?;
        if let Some(among) = among {
            let value =
                self.constraints.collection.field(&among.field).ok()?.normalize_yaml_value(&among.equals).ok()?;
            filters.push(same(&among.field).filter(|own| *own == Filter::new(&among.field, Op::Eq, &value))?);
        }
        Some(filters)
    }
}

impl Search<'_> {
    pub fn limit(&self) -> u32 {
        // The record itself may be among them.
        if let Test::Unique(_) = self.constraint.test { 2 } else { MAX_CANDIDATES + 1 }
    }
}

impl Constraint<'_> {
    fn undecided(&self, why: &str) -> String {
        format!("the constraint `{}` cannot be judged, since {why}", self.name)
    }
}
