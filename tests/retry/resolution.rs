//! Delays at the resolution of the clock.

use std::collections::BTreeSet;
use std::time::Duration;

use tower_steady::retry::{Jitter, RetryPolicy};

use crate::support::{Bench, Fault};

#[test]
fn full_jitter_reaches_both_ends_of_its_range() {
    let policy = RetryPolicy::new().constant(Duration::from_nanos(2)).jitter(Jitter::Full);
    let waits = Bench::new().waits(policy.max_attempts(100), Fault::Busy);
    assert_eq!(BTreeSet::from_iter(waits), [0, 1, 2].map(Duration::from_nanos).into());
}
