//! Each key comes once, as when a flood of addresses scans a server.

use std::time::{Duration, Instant};

use tower::BoxError;
use tower_steady::rate_limit::{KeyedLimiter, Quota};

const KEYS: u64 = 10_000_000;

pub(crate) fn run() -> Result<(), BoxError> {
    for quota in [Quota::per_second(1), Quota::per_day(1)] {
        let (limiter, start) = (KeyedLimiter::new(quota), Instant::now());
        let mut slowest = Duration::ZERO;
        let memory = allocation_counter::measure(|| {
            slowest = slowest_of(0..KEYS, |key| assert!(limiter.try_acquire(key).is_ok()));
        });
        let took = start.elapsed();
        // The system, or a virtual machine's host, also stops a thread that does nothing.
        let idle = slowest_of((0..).take_while(|_| start.elapsed() < 2 * took), drop);
        println!(
            "one-shot-keys  {KEYS} at {quota} in {took:.1?}; {} held; peak {:.1} MB; \
             slowest call {slowest:.2?}; longest pause of an empty loop {idle:.2?}",
            limiter.key_count(),
            memory.bytes_max as f64 / 1e6,
        );
    }
    Ok(())
}

fn slowest_of(keys: impl Iterator<Item = u64>, call: impl Fn(u64)) -> Duration {
    let mut before = Instant::now();
    let times = keys.map(|key| {
        call(key);
        let now = Instant::now();
        now - std::mem::replace(&mut before, now)
    });
    times.max().unwrap_or_default()
}
