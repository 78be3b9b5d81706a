//! Each key comes once, as when a flood of addresses scans a server.

use std::time::{Duration, Instant};

use tower::BoxError;
use tower_steady::rate_limit::{KeyedLimiter, Quota};
use tower_steady::testing::MiniExecutor;

const KEYS: u64 = 10_000_000;
const KEYS_A_MILLISECOND: u64 = 1000;

pub(crate) fn run() -> Result<(), BoxError> {
    for quota in [Quota::per_second(1), Quota::per_day(1)] {
        let (limiter, start) = (KeyedLimiter::new(quota), Instant::now());
        let mut slowest = Duration::ZERO;
        let memory = allocation_counter::measure(|| slowest = slowest_call(&limiter, 0..KEYS));
        let took = start.elapsed();

        // The system, or a virtual machine's host, stops any thread now and then. Two replays do
        // the same work, so a stall that is the limiter's own comes at the same place in both.
        let both = replay(quota).into_iter().zip(replay(quota));
        let own = both.map(|(first, second)| first.min(second)).max().unwrap_or_default();
        println!(
            "one-shot-keys  {KEYS} at {quota} in {took:.1?}; {} held; peak {:.1} MB; \
             slowest call {slowest:.2?}; slowest that repeats in a replay {own:.2?}",
            limiter.key_count(),
            memory.bytes_max as f64 / 1e6,
        );
    }
    Ok(())
}

/// The real time of the slowest call in each millisecond of a run on virtual time and fixed seeds.
fn replay(quota: Quota) -> Vec<Duration> {
    let executor = MiniExecutor::new();
    let limiter = KeyedLimiter::builder(quota).clock(executor.clock()).build();
    let millisecond = |first| {
        executor.advance(Duration::from_millis(1));
        slowest_call(&limiter, first..first + KEYS_A_MILLISECOND)
    };
    (0..KEYS).step_by(KEYS_A_MILLISECOND as usize).map(millisecond).collect()
}

fn slowest_call(limiter: &KeyedLimiter, keys: impl Iterator<Item = u64>) -> Duration {
    let mut before = Instant::now();
    let times = keys.map(|key| {
        assert!(limiter.try_acquire(key).is_ok());
        let now = Instant::now();
        now - std::mem::replace(&mut before, now)
    });
    times.max().unwrap_or_default()
}
