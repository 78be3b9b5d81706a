//! What a place that keeps buckets must do.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::Quota;
use super::table::Id;
use crate::key::Key;
use crate::store::StoreFuture;

/// A place that keeps token buckets, so that several limiters or processes share them.
///
/// The layer adds the deadline, the [`Fallback`](super::Fallback) and the memory of recent
/// refusals, so a store only decides. Check yours with the conformance suite in
/// [`testing`](crate::testing).
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a store for rate limits",
    note = "use `rate_limit::MemoryStore` or the Redis store, or implement `LimitStore`"
)]
pub trait LimitStore: Send + Sync + 'static {
    /// Takes each check's cost from its bucket if all of them fit, and otherwise takes nothing.
    ///
    /// - It is one atomic step, on the store's own clock. The keys of one call are distinct.
    /// - A bucket starts full and refills continuously. A full one need not be kept.
    /// - When a key's quota differs from its last call's, the tokens in use at this moment carry
    ///   over, capped at the new burst, and refill at the new rate. That holds after a refusal too.
    /// - A cost of zero always fits and only reads the bucket.
    /// - A call that is applied twice may spend twice, but must never admit more.
    ///
    /// The answer has one [`Outcome`] for each check, in order. A store that cannot decide all the
    /// keys in one step may go through them in order and end its answer at the first refusal.
    fn acquire(&self, checks: &[Check]) -> StoreFuture<Decision>;
}

impl<S: LimitStore + ?Sized> LimitStore for Arc<S> {
    fn acquire(&self, checks: &[Check]) -> StoreFuture<Decision> {
        (**self).acquire(checks)
    }
}

impl<S: LimitStore + ?Sized> LimitStore for Box<S> {
    fn acquire(&self, checks: &[Check]) -> StoreFuture<Decision> {
        (**self).acquire(checks)
    }
}

/// What one rule asks of one bucket.
#[derive(Clone, Debug)]
pub struct Check {
    key: Key,
    quota: Quota,
    cost: u64,
    /// The place of the rule in its layer.
    pub(crate) rule: usize,
    /// The key as its layer's own table knows it.
    pub(super) id: Id,
    /// Filled in by the limiter, where it learned the bucket's state.
    pub(crate) outcome: Option<Outcome>,
}

impl Check {
    /// Asks for `cost` tokens from the bucket that `key` names.
    #[inline]
    #[must_use]
    pub fn new(key: Key, quota: Quota, cost: u64) -> Self {
        Self { key, quota, cost, rule: 0, id: Id::default(), outcome: None }
    }

    /// The bucket's name, scoped by the rule's. A network store uses its [`Key::digest`].
    #[inline]
    #[must_use]
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// The bucket's quota, which may differ from one call to the next.
    #[inline]
    #[must_use]
    pub fn quota(&self) -> Quota {
        self.quota
    }

    /// How many tokens to take.
    #[inline]
    #[must_use]
    pub fn cost(&self) -> u64 {
        self.cost
    }

    pub(super) fn scaled(&self, share: f64) -> Self {
        Self { quota: self.quota.scaled(share), ..self.clone() }
    }
}

/// A store's answer: an [`Outcome`] for each [`Check`], in order. Make one with `collect`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision(SmallVec<[Outcome; 2]>);

impl Decision {
    /// Whether every check fitted, so that the tokens were taken.
    #[must_use]
    pub fn is_admitted(&self) -> bool {
        self.0.iter().all(Outcome::has_room)
    }

    /// What each check found.
    #[must_use]
    pub fn outcomes(&self) -> &[Outcome] {
        &self.0
    }
}

impl FromIterator<Outcome> for Decision {
    fn from_iter<I: IntoIterator<Item = Outcome>>(outcomes: I) -> Self {
        Self(outcomes.into_iter().collect())
    }
}

/// Whether one check fitted, and the state in which the call left its bucket.
///
/// Tokens are rounded down and times up, so a caller who acts on them is not refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    remaining: u64,
    more_in: Duration,
    fit: Fit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fit {
    Now,
    After(Duration),
    Never,
}

impl Outcome {
    /// The bucket had room for the cost. It was taken only if every other check fitted too.
    #[must_use]
    pub fn fits(remaining: u64, more_in: Duration) -> Self {
        Self { remaining, more_in, fit: Fit::Now }
    }

    /// The bucket will have room for the cost after `retry_after`.
    #[must_use]
    pub fn exhausted(remaining: u64, more_in: Duration, retry_after: Duration) -> Self {
        Self { remaining, more_in, fit: Fit::After(retry_after) }
    }

    /// The cost is above the burst.
    #[must_use]
    pub fn never_fits(remaining: u64, more_in: Duration) -> Self {
        Self { remaining, more_in, fit: Fit::Never }
    }

    /// Whether the bucket had room for the cost.
    #[must_use]
    pub fn has_room(&self) -> bool {
        self.fit == Fit::Now
    }

    /// Whether the cost is above the burst.
    #[must_use]
    pub fn can_never_fit(&self) -> bool {
        self.fit == Fit::Never
    }

    /// The time until the cost fits, or `None` if it fitted or never will.
    #[must_use]
    pub fn retry_after(&self) -> Option<Duration> {
        match self.fit {
            Fit::After(wait) => Some(wait),
            Fit::Now | Fit::Never => None,
        }
    }

    /// The whole tokens left in the bucket.
    #[must_use]
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// The time until [`remaining`](Self::remaining) grows by one. Zero for a full bucket.
    #[must_use]
    pub fn more_in(&self) -> Duration {
        self.more_in
    }
}
