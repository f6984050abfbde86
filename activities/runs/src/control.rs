//! Pauses, resumes, steers, cancels or terminates a run for a person.

use abide_proto::{caller::Caller, id::RunId};

use crate::{Error, Result, Runs, check_message};

#[derive(Debug, PartialEq)]
pub enum RunCommand {
    Pause,
    Resume,
    /// Gives the run a further message.
    Steer(String),
    Cancel,
    Terminate,
}

impl RunCommand {
    /// Only `steer` uses the message.
    pub fn parse(name: &str, message: String) -> Result<Self> {
        match name {
            "pause" => Ok(Self::Pause),
            "resume" => Ok(Self::Resume),
            "steer" => {
                check_message(&message)?;
                Ok(Self::Steer(message))
            }
            "cancel" => Ok(Self::Cancel),
            "terminate" => Ok(Self::Terminate),
            _ => Err(Error::invalid("the command must be pause, resume, steer, cancel or terminate")),
        }
    }
}

impl Runs {
    /// Returns the caller in whose name the command would speak to the run. Only steering does so.
    pub async fn identity_used_by(&self, run: RunId, command: &RunCommand) -> Result<Option<Caller>> {
        if !matches!(command, RunCommand::Steer(_)) {
            return Ok(None);
        }
        match self.store.run_context(run).await {
            Err(abide_store::Error::Stopped) => Err(has_ended(run)),
            context => Ok(Some(context?.caller)),
        }
    }

    /// Check first that the person may use the identity which [`Self::identity_used_by`] returns.
    pub async fn control(&self, run: RunId, command: RunCommand, by: &str) -> Result<()> {
        match command {
            RunCommand::Pause => self.store.pause(run, by).await?,
            RunCommand::Resume => self.store.resume(run, by).await?,
            RunCommand::Steer(message) => {
                let mask = self.mask_of(run).await?.ok_or_else(|| has_ended(run))?;
                self.store.steer(run, mask.text(&message), by).await?;
            }
            RunCommand::Cancel => self.store.cancel(run, by).await?,
            RunCommand::Terminate => self.store.terminate(run, by).await?,
        }
        Ok(())
    }
}

fn has_ended(run: RunId) -> Error {
    Error::refused(format!("run {run} has already ended"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_steering_needs_a_message() {
        assert_eq!(RunCommand::parse("pause", String::new()).unwrap(), RunCommand::Pause);
        assert_eq!(RunCommand::parse("steer", "Stop.".into()).unwrap(), RunCommand::Steer("Stop.".into()));
        assert!(matches!(RunCommand::parse("steer", " ".into()), Err(Error::Invalid(_))));
    }

    #[test]
    fn an_unknown_command_is_invalid() {
        assert!(matches!(RunCommand::parse("stop", String::new()), Err(Error::Invalid(_))));
    }
}
