//! Random faults and delays, drawn from a clock so that they follow the mini executor's seed.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::time::{Clock, saturating_nanos};

/// One of the keys, each with the chance that is its value, or none with the chance that is left.
pub(super) fn pick<T: Copy>(clock: &Clock, chances: &BTreeMap<T, f64>) -> Option<T> {
    let mut draw = (clock.random() >> 11) as f64 / (1u64 << 53) as f64;
    chances.iter().find_map(|(&choice, chance)| {
        draw -= chance;
        (draw < 0.0).then_some(choice)
    })
}

pub(super) fn delay_up_to(clock: &Clock, max: Duration) -> Duration {
    Duration::from_nanos(
        ((u128::from(saturating_nanos(max)) * u128::from(clock.random())) >> 64) as u64,
    )
}
