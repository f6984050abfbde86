//! Why a use case has failed.

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each variant except `Store` holds a message for whoever made the request.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request is wrong in itself.
    #[error("{0}")]
    Invalid(String),
    /// The request cannot be met in the state that things are in.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Internal(String),
    #[error(transparent)]
    Store(#[from] abide_store::Error),
}

impl Error {
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::Invalid(message.into())
    }

    pub(crate) fn refused(message: impl Into<String>) -> Self {
        Self::Refused(message.into())
    }

    pub(crate) fn denied(message: impl Into<String>) -> Self {
        Self::Store(abide_store::Error::Denied(message.into()))
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self::NotFound(message.into())
    }

    pub(crate) fn internal(message: impl Into<String>) -> Self {
        Self::Internal(message.into())
    }

    /// Returns the reason why the request was turned down. Any other failure of the store comes back as an error.
    pub fn into_refusal(self) -> abide_store::Result<String> {
        match self {
            Self::Store(abide_store::Error::Refused(why) | abide_store::Error::Denied(why)) => Ok(why),
            Self::Store(abide_store::Error::TooManyRuns(why)) => Ok(why),
            Self::Store(error) => Err(error),
            refusal => Ok(refusal.to_string()),
        }
    }
}

impl From<abide_workspace::Error> for Error {
    fn from(error: abide_workspace::Error) -> Self {
        match error {
            abide_workspace::Error::Store(error) => Self::Store(error),
            other => Self::Refused(other.to_string()),
        }
    }
}
