//! Decides whose own logins a run that a person starts may use.

use abide_proto::{actor::END_USER_PREFIX, caller::Caller};
use abide_store::RunLinks;
use uuid::Uuid;

use crate::{Result, Runs};

impl Runs {
    /// Returns `starter`, unless the run acts for somebody else. It then gets neither their logins nor the starter's.
    pub(crate) async fn login_user(&self, starter: &str, links: &RunLinks) -> Result<Option<String>> {
        let mut caller = Caller::of_session(Uuid::nil().into(), &links.session_metadata, starter);
        if let Some(session) = links.session {
            caller = self.store.caller(session).await?;
        }
        if let Some(fork) = &links.fork {
            // A fork belongs to whoever makes it, but it keeps a sender or an end user.
            let source = self.store.caller(self.store.run(fork.of).await?.session).await?;
            if source.sender().is_some() {
                caller = source;
            }
        }
        Ok(if is_named(&caller, starter) { Some(starter.to_owned()) } else { None })
    }
}

fn is_named(caller: &Caller, name: &str) -> bool {
    match name.strip_prefix(END_USER_PREFIX) {
        Some(id) => caller.identity() == Some(("end_user", id)),
        None => caller.is_person(name),
    }
}

#[cfg(test)]
mod tests {
    use abide_proto::{actor::END_USER_KEY, placeholders::Values};

    use super::*;

    #[test]
    fn only_the_person_for_whom_a_session_acts_has_their_logins_in_it() {
        let caller = |metadata: Values, creator| Caller::of_session(Uuid::nil().into(), &metadata, creator);
        let of_ada = caller(Values::new(), "ada");
        assert!(is_named(&of_ada, "ada"));
        assert!(!is_named(&of_ada, "bob") && !is_named(&of_ada, "end-user:ada"));

        let of_ann = caller([(END_USER_KEY.into(), "ann".into())].into(), "end-user:ann");
        assert!(is_named(&of_ann, "end-user:ann"));
        assert!(!is_named(&of_ann, "ann") && !is_named(&of_ann, "end-user:bob"));

        // A backend's own login must not serve all the customers for whom it starts runs.
        assert!(!is_named(&caller(Caller::claim("customer", "7"), "backend"), "backend"));
        assert!(!is_named(&caller(Caller::claim("stigmer_user", "ada"), "backend"), "backend"));
    }
}
