//! Who acts through the API: a member of staff, or an end user of a product that has an agent in it.

use std::collections::BTreeSet;

/// An end user's name in logs, decisions and sessions is this and their id. No member of staff's name begins with it.
pub const END_USER_PREFIX: &str = "end-user:";

/// The key of a session's metadata that holds the id of the end user for whom it acts.
pub const END_USER_KEY: &str = "abide/end-user";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Actor {
    Staff(Staff),
    /// It holds the id that the product's backend has given them.
    EndUser(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Staff {
    /// The token's email, or else its person's id.
    pub name: String,
    /// The other ids and emails that the same person's tokens have.
    pub other_names: BTreeSet<String>,
    pub groups: BTreeSet<String>,
}

impl Actor {
    /// Returns a member of staff who has one name and no group.
    pub fn staff(name: &str) -> Self {
        Self::Staff(Staff { name: name.into(), ..Staff::default() })
    }

    /// Returns the name that is stored with what they do.
    pub fn name(&self) -> String {
        match self {
            Self::Staff(staff) => staff.name.clone(),
            Self::EndUser(id) => end_user_name(id),
        }
    }

    /// Whether a stored name, or one in a document, means this person.
    pub fn is(&self, name: &str) -> bool {
        match self {
            Self::Staff(staff) => staff.name == name || staff.other_names.contains(name),
            Self::EndUser(id) => name.strip_prefix(END_USER_PREFIX) == Some(id),
        }
    }

    pub fn is_in_group(&self, group: &str) -> bool {
        matches!(self, Self::Staff(staff) if staff.groups.contains(group))
    }

    pub fn end_user(&self) -> Option<&str> {
        match self {
            Self::Staff(_) => None,
            Self::EndUser(id) => Some(id),
        }
    }
}

pub fn end_user_name(id: &str) -> String {
    format!("{END_USER_PREFIX}{id}")
}
