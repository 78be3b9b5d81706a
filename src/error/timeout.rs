use std::error::Error;
use std::fmt;
use std::time::Duration;

/// A call did not finish in time. Its effect may or may not have happened.
#[derive(Clone, Debug)]
pub struct TimeoutError {
    limit: Duration,
}

impl TimeoutError {
    pub(crate) fn new(limit: Duration) -> Self {
        Self { limit }
    }

    /// The time that the call was allowed.
    #[must_use]
    pub fn limit(&self) -> Duration {
        self.limit
    }
}

impl fmt::Display for TimeoutError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the call timed out after {:?}", self.limit)
    }
}

impl Error for TimeoutError {}
