use std::fmt;
use std::time::Duration;

use super::{Fingerprint, Token};

/// Where the work of one key stands. `Debug` does not show the value.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum RecordState<V> {
    /// Its owner holds a lease that has not run out.
    Running,
    /// Its lease ran out or its owner gave up, so the effect may or may not have happened.
    Abandoned,
    /// It finished with this value.
    Done(V),
    /// It finished, but the value could not be kept.
    DoneWithoutValue,
    /// It failed, never started or was cleared. The next call runs it.
    Released,
}

impl<V> fmt::Debug for RecordState<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Running => "Running",
            Self::Abandoned => "Abandoned",
            Self::Done(_) => "Done(..)",
            Self::DoneWithoutValue => "DoneWithoutValue",
            Self::Released => "Released",
        })
    }
}

/// What a store holds for one key, as of the moment that it answered.
#[derive(Clone)]
pub struct Record<V> {
    state: RecordState<V>,
    owner: Token,
    runs: u32,
    expires_in: Duration,
    fingerprint: Option<Fingerprint>,
    rerun: bool,
}

impl<V> Record<V> {
    /// A record for a store to answer with. It has no fingerprint and is not a rerun.
    #[must_use]
    pub fn new(state: RecordState<V>, owner: Token, runs: u32, expires_in: Duration) -> Self {
        Self { state, owner, runs, expires_in, fingerprint: None, rerun: false }
    }

    /// Sets the [`fingerprint`](Self::fingerprint).
    #[must_use]
    pub fn with_fingerprint(self, fingerprint: Option<Fingerprint>) -> Self {
        Self { fingerprint, ..self }
    }

    /// Sets [`is_rerun`](Self::is_rerun).
    #[must_use]
    pub fn with_rerun(self, rerun: bool) -> Self {
        Self { rerun, ..self }
    }

    pub(super) fn map<T>(self, convert: impl FnOnce(V) -> T) -> Record<T> {
        let Self { state, owner, runs, expires_in, fingerprint, rerun } = self;
        let state = match state {
            RecordState::Running => RecordState::Running,
            RecordState::Abandoned => RecordState::Abandoned,
            RecordState::Done(value) => RecordState::Done(convert(value)),
            RecordState::DoneWithoutValue => RecordState::DoneWithoutValue,
            RecordState::Released => RecordState::Released,
        };
        Record { state, owner, runs, expires_in, fingerprint, rerun }
    }

    /// Where the work stands.
    #[must_use]
    pub fn state(&self) -> &RecordState<V> {
        &self.state
    }

    /// Where the work stands, with the value owned.
    #[must_use]
    pub fn into_state(self) -> RecordState<V> {
        self.state
    }

    /// The token of the last claim that was granted.
    #[must_use]
    pub fn owner(&self) -> Token {
        self.owner
    }

    /// How many claims were granted in the life of this record.
    #[must_use]
    pub fn runs(&self) -> u32 {
        self.runs
    }

    /// The time until the store forgets this record.
    #[must_use]
    pub fn expires_in(&self) -> Duration {
        self.expires_in
    }

    /// The fingerprint of the request that the key belongs to.
    #[must_use]
    pub fn fingerprint(&self) -> Option<Fingerprint> {
        self.fingerprint
    }

    /// Whether the owner took over abandoned work.
    #[must_use]
    pub fn is_rerun(&self) -> bool {
        self.rerun
    }
}

impl<V> fmt::Debug for Record<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Record")
            .field("state", &self.state)
            .field("runs", &self.runs)
            .field("rerun", &self.rerun)
            .field("expires_in", &self.expires_in)
            .finish_non_exhaustive()
    }
}
