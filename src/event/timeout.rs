use std::time::Duration;

use super::{Severity, Summary};

/// What a timeout decided.
#[derive(Debug)]
#[non_exhaustive]
pub enum TimeoutEvent {
    /// A call was dropped because it took too long.
    #[non_exhaustive]
    TimedOut {
        /// The time that it was allowed.
        limit: Duration,
    },
}

impl TimeoutEvent {
    pub(super) fn summary(&self) -> Summary<'static> {
        match *self {
            Self::TimedOut { limit } => {
                Summary::new(Severity::Notable, "timed_out").duration(limit)
            }
        }
    }
}
