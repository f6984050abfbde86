//! Gives a live run a further message from a person.

use abide_proto::{caller::Caller, id::RunId};

use crate::{Error, Result, Runs};

impl Runs {
    /// The caller has checked the message with [`crate::check_message`].
    pub async fn steer(&self, run: RunId, message: &str, by: &str) -> Result<()> {
        let mask = self.mask_of(run).await?.ok_or_else(|| has_ended(run))?;
        Ok(self.store.steer(run, mask.text(message), by).await?)
    }

    /// Returns whom a run acts for, which decides who may steer it. A run that has ended is refused.
    pub async fn caller_of_live_run(&self, run: RunId) -> Result<Caller> {
        match self.store.run_context(run).await {
            Err(abide_store::Error::Stopped) => Err(has_ended(run)),
            context => Ok(context?.caller),
        }
    }
}

fn has_ended(run: RunId) -> Error {
    Error::refused(format!("run {run} has already ended"))
}
