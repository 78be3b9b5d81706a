//! How the limiter holds up at sizes that tests do not reach: `cargo bench --bench scale`.

use std::time::{Duration, Instant};

use tower::{Layer, ServiceExt, service_fn};
use tower_steady::rate_limit::{KeyedLimiter, Quota, RateLimitLayer};
use tower_steady::testing::MiniExecutor;

const ONE_SHOT_KEYS: u64 = 10_000_000;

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
    let (start, mut slowest, mut over_1_ms) = (Instant::now(), Duration::ZERO, 0);
    let memory = allocation_counter::measure(|| {
        let mut before = Instant::now();
        for key in 0..ONE_SHOT_KEYS {
            assert!(limiter.try_acquire(key).is_ok());
            let now = Instant::now();
            slowest = slowest.max(now - before);
            over_1_ms += u32::from(now - before > Duration::from_millis(1));
            before = now;
        }
    });
    println!(
        "one-shot-keys   {ONE_SHOT_KEYS} at {quota}: {:.0?} each; {} held; peak {:.1} MB; \
         slowest call {slowest:.2?}; {over_1_ms} over 1 ms",
        start.elapsed() / ONE_SHOT_KEYS as u32,
        limiter.key_count(),
        memory.bytes_max as f64 / 1e6,
    );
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
