use super::{Severity, Summary};

/// What a single flight decided.
#[derive(Debug)]
#[non_exhaustive]
pub enum SingleFlightEvent {
    /// A call joined one that was already running.
    #[non_exhaustive]
    Joined {},
}

impl SingleFlightEvent {
    pub(super) fn summary(&self) -> Summary<'static> {
        match *self {
            Self::Joined {} => Summary::new(Severity::Routine, "joined"),
        }
    }
}
