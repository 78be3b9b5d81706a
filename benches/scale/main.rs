//! How the limiter holds up at sizes that tests do not reach: `cargo bench --bench scale`.

use std::time::{Duration, Instant};

use tower::{Layer, ServiceExt, service_fn};
use tower_steady::rate_limit::{KeyedLimiter, Quota, RateLimitLayer};
use tower_steady::testing::MiniExecutor;

const ONE_SHOT_KEYS: u64 = 10_000_000;
const BATCH: u64 = 500;

fn main() {
    // `cargo test --all-targets` runs benchmarks too, unoptimised and without this flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return;
    }
    one_shot_keys(Quota::per_second(1));
    one_shot_keys(Quota::per_day(1));

    let fastest = |waiters| (0..5).map(|_| serve(waiters)).min().unwrap_or_default();
    let (few, many) = (fastest(10_000), fastest(100_000));
    let growth = many.as_secs_f64() / few.as_secs_f64();
    println!("waiters         10,000 in {few:.1?}; 100,000 in {many:.1?}; growth={growth:.1}");
}

/// Each key comes once, as when a flood of addresses scans a server.
fn one_shot_keys(quota: Quota) {
    let limiter = KeyedLimiter::new(quota);
    let (start, mut slowest, mut slowest_own) = (Instant::now(), Duration::ZERO, Duration::ZERO);
    let memory = allocation_counter::measure(|| {
        for batch in 0..ONE_SHOT_KEYS / BATCH {
            let (preempted_before, mut slowest_here) = (preempted(), Duration::ZERO);
            let mut before = Instant::now();
            for key in batch * BATCH..(batch + 1) * BATCH {
                assert!(limiter.try_acquire(key).is_ok());
                let now = Instant::now();
                slowest_here = slowest_here.max(now - before);
                before = now;
            }
            slowest = slowest.max(slowest_here);
            let own = slowest_here.saturating_sub(preempted() - preempted_before);
            slowest_own = slowest_own.max(own);
        }
    });
    println!(
        "one-shot-keys   {ONE_SHOT_KEYS} at {quota} in {:.1?}; {} held; peak {:.1} MB; \
         slowest call {slowest:.2?}, or {slowest_own:.2?} less time preempted",
        start.elapsed(),
        limiter.key_count(),
        memory.bytes_max as f64 / 1e6,
    );
}

/// How long this thread has waited for a processor. Only Linux says.
fn preempted() -> Duration {
    let stats = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    Duration::from_nanos(stats.split(' ').nth(1).and_then(|n| n.parse().ok()).unwrap_or(0))
}

/// The real time that it takes to serve waiters on one key, with no time spent asleep.
fn serve(waiters: usize) -> Duration {
    let executor = MiniExecutor::new();
    let layer = RateLimitLayer::builder()
        .rule("one", |(): &()| Some(()), Quota::per_second(1000).with_burst(10))
        .max_wait(Duration::from_secs(3600))
        .clock(executor.clock())
        .build();
    let service = layer.layer(service_fn(async |()| Ok::<_, std::io::Error>(())));
    let start = Instant::now();
    for _ in 0..waiters {
        let call = service.clone().oneshot(());
        executor.spawn(async { call.await.unwrap() });
    }
    assert_eq!(executor.run(), waiters);
    start.elapsed()
}
