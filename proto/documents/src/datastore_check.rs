//! Checks what a schema cannot say about a `Datastore` document: its names, references, limits and expressions.

use abide_dsl::ValidationError;

use crate::{
    datastore::{
        Authorization, Binding, BoundSubject, ChannelSender, Check, Collection, DatastoreSpec, Equality, Field,
        FieldType, Principal, Relation, RoleGrant, Unique, Verb, unknown,
    },
    fields::zone_fault,
    records::{
        SYSTEM_FIELDS,
        rule::{Rule, RuleScope},
    },
};

const MOST_COLLECTIONS: usize = 50;
const MOST_FIELDS: usize = 100;
const MOST_CONSTRAINTS: usize = 80;

impl DatastoreSpec {
    pub(super) fn check(&self) -> Vec<ValidationError> {
        let mut faults = Faults::default();
        faults.0.extend(zone_fault(self.timezone.as_deref()).map(|why| ValidationError::new("/timezone", why)));
        let Authorization { roles, bindings, default_role } = &self.authorization;
        faults
            .names(roles.iter().enumerate().map(|(index, role)| (format!("/authorization/roles/{index}"), &role.name)));
        for (index, Binding { subject, role }) in bindings.iter().enumerate() {
            let at = format!("/authorization/bindings/{index}");
            faults.add_if_error(format!("{at}/role"), self.role(role));
            faults.add_if_error(format!("{at}/subject"), subject.check());
        }
        default_role.iter().for_each(|role| faults.add_if_error("/authorization/default_role", self.role(role)));
        faults.add_if_error("/collections", count("collections", self.collections.len(), 1, MOST_COLLECTIONS));
        let with_pointers =
            || self.collections.iter().enumerate().map(|(index, it)| (format!("/collections/{index}"), it));
        faults.names(with_pointers().map(|(at, collection)| (at, &collection.name)));
        for (at, collection) in with_pointers().take(MOST_COLLECTIONS) {
            collection.check_fields(&at, &mut faults);
            self.check_constraints(collection, &at, &mut faults);
            self.check_grants(collection, &at, &mut faults);
        }
        faults.0
    }

    fn role(&self, name: &str) -> Result<(), String> {
        let names = || self.authorization.roles.iter().map(|role| role.name.as_str());
        if names().any(|known| known == name) { Ok(()) } else { Err(unknown("role", name, names())) }
    }

    fn check_constraints(&self, this: &Collection, at: &str, faults: &mut Faults) {
        let mut names = Vec::new();
        let size = this.uniques.len() + this.checks.len() + this.exists.len() + this.not_exists.len();
        if let excess @ Err(_) = count("constraints", size, 0, MOST_CONSTRAINTS) {
            return faults.add_if_error(at, excess);
        }
        for (index, Unique { name, fields, among, .. }) in this.uniques.iter().enumerate() {
            let at = format!("{at}/uniques/{index}");
            faults.add_if_error(format!("{at}/fields"), count("fields", fields.len(), 1, 10));
            for (index, field) in fields.iter().enumerate() {
                faults.add_if_error(format!("{at}/fields/{index}"), this.field(field).and_then(Field::comparable));
            }
            if let Some(Equality { field, equals }) = among {
                let field = this.field(field).and_then(Field::comparable);
                faults.add_if_error(format!("{at}/where"), field.and_then(|field| field.normalize_yaml_value(equals)));
            }
            names.push((at, name));
        }
        let mut rule = |at: String, source: Option<&String>, that| {
            faults.add_if_error(at, source.map(|source| Rule::compile(source, RuleScope { this, that })).transpose());
        };
        for (index, Check { name, expression, when, .. }) in this.checks.iter().enumerate() {
            let at = format!("{at}/checks/{index}");
            rule(format!("{at}/expression"), Some(expression), None);
            rule(format!("{at}/when"), when.as_ref(), None);
            names.push((at, name));
        }
        let mut unknown_collections = Vec::new();
        for (list, relations) in [("exists", &this.exists), ("not_exists", &this.not_exists)] {
            for (index, Relation { name, collection, fits, when, .. }) in relations.iter().enumerate() {
                let at = format!("{at}/{list}/{index}");
                match self.collection(collection) {
                    Ok(that) => rule(format!("{at}/where"), Some(fits), Some(that)),
                    Err(why) => unknown_collections.push(ValidationError::new(format!("{at}/collection"), why)),
                }
                rule(format!("{at}/when"), when.as_ref(), None);
                names.push((at, name));
            }
        }
        faults.0.extend(unknown_collections);
        faults.names(names);
    }

    fn check_grants(&self, collection: &Collection, at: &str, faults: &mut Faults) {
        for (index, RoleGrant { role, verbs, read_fields, .. }) in collection.grants.iter().enumerate() {
            let at = format!("{at}/grants/{index}");
            faults.add_if_error(format!("{at}/role"), self.role(role));
            let earlier = collection.grants[..index].iter().filter(|grant| grant.role == *role);
            if let Some(verb) = earlier.flat_map(|grant| &grant.verbs).find(|verb| verbs.contains(verb)) {
                faults.add(format!("{at}/verbs"), format!("`{role}` has a grant for `{verb}` already; keep one"));
            }
            if !read_fields.is_empty() && !verbs.contains(&Verb::Read) {
                faults.add(format!("{at}/read_fields"), "`read_fields` belongs to the grant that has `read`");
            }
            for (index, name) in
                read_fields.iter().enumerate().filter(|(_, name)| !SYSTEM_FIELDS.contains(&name.as_str()))
            {
                faults.add_if_error(format!("{at}/read_fields/{index}"), collection.field(name));
            }
        }
    }
}

impl BoundSubject {
    fn check(&self) -> Result<(), String> {
        match (&self.channel_sender, &self.principal) {
            (Some(ChannelSender { sender_kind, value }), None) => {
                abide_proto::channel::Provider::of_sender(sender_kind)
                    .map_or(Ok(()), |provider| provider.address(value).map(drop))
            }
            (None, Some(Principal { kind: Some(kind), .. })) if kind != "identity_account" => {
                Err("a principal is a person; write `kind: identity_account`, or leave it out".into())
            }
            (None, Some(_)) => Ok(()),
            _ => Err("a subject is either `channel_sender` or `principal`".into()),
        }
    }
}

impl Collection {
    fn check_fields(&self, at: &str, faults: &mut Faults) {
        faults.add_if_error(format!("{at}/fields"), count("fields", self.fields.len(), 1, MOST_FIELDS));
        let with_pointers =
            || self.fields.iter().enumerate().map(|(index, field)| (format!("{at}/fields/{index}"), field));
        faults.names(with_pointers().map(|(at, field)| (at, &field.name)));
        for (at, field) in with_pointers() {
            if SYSTEM_FIELDS.contains(&field.name.as_str()) {
                faults.add(format!("{at}/name"), format!("every record gets its own `{}`; remove this", field.name));
            }
            if !field.enum_values.is_empty() && field.kind != FieldType::String {
                faults.add(format!("{at}/enum_values"), "only a `string` has `enum_values`");
            }
            if !field.default.is_null() {
                faults.add_if_error(format!("{at}/default"), field.normalize_yaml_value(&field.default));
            }
        }
    }
}

#[derive(Default)]
struct Faults(Vec<ValidationError>);

impl Faults {
    fn add(&mut self, at: impl Into<String>, message: impl Into<String>) {
        self.0.push(ValidationError::new(at, message));
    }

    fn add_if_error<T>(&mut self, at: impl Into<String>, outcome: Result<T, String>) {
        self.0.extend(outcome.err().map(|why| ValidationError::new(at, why)));
    }

    /// Checks that the names are legal and unique. Each comes with the pointer to its owner.
    fn names<'a>(&mut self, names: impl IntoIterator<Item = (String, &'a String)>) {
        let mut seen = std::collections::BTreeSet::new();
        for (at, name) in names {
            let is_legal = name.starts_with(|c: char| c.is_ascii_lowercase())
                && name.len() <= 63
                && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_');
            if !is_legal {
                self.add(at + "/name", "a name has up to 63 of a-z, 0-9 and `_`, and starts with a letter");
            } else if !seen.insert(name) {
                self.add(at + "/name", format!("the name `{name}` is taken already; rename one"));
            }
        }
    }
}

fn count(what: &str, count: usize, least: usize, most: usize) -> Result<(), String> {
    if (least..=most).contains(&count) { Ok(()) } else { Err(format!("give from {least} to {most} {what}")) }
}
