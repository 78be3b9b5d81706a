use super::{Severity, Summary};

/// What a retry decided.
#[derive(Debug)]
#[non_exhaustive]
pub enum RetryEvent {
    /// An attempt failed and another will follow.
    #[non_exhaustive]
    Retrying {
        /// The attempt that failed, counting from 1.
        attempt: u32,
    },
}

impl RetryEvent {
    pub(super) fn summary(&self) -> Summary<'static> {
        match *self {
            Self::Retrying { attempt } => {
                Summary::new(Severity::Notable, "retrying").attempt(attempt)
            }
        }
    }
}
