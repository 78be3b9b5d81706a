//! One stack of every layer, on each executor. Only counts are asserted, never real time.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use tower::{ServiceBuilder, ServiceExt};
use tower_steady::idempotency::{IdempotencyLayer, MemoryStore};
use tower_steady::rate_limit::{PaceLayer, Quota, RateLimitLayer};
use tower_steady::retry::{RetryLayer, RetryPolicy};
use tower_steady::single_flight::SingleFlightLayer;
use tower_steady::testing::{self, MiniExecutor, MockService, Reply};
use tower_steady::time::Clock;
use tower_steady::timeout::TimeoutLayer;

type Call = BoxFuture<'static, u32>;

/// 32 callers share 4 orders, and the first attempt fails. Every layer has to wait for something.
async fn check_the_stack(clock: Clock, work: Duration, spawn: impl Fn(Call) -> Call) {
    let is_first = AtomicBool::new(true);
    let bank = MockService::from_fn(clock.clone(), move |order: u32| {
        match is_first.swap(false, Relaxed) {
            true => Reply::err(io::Error::from(io::ErrorKind::ConnectionReset)).after(work),
            false => Reply::ok(order * 100).after(work),
        }
    });
    let clock = || clock.clone();
    let patience = Duration::from_secs(24 * 60 * 60);
    let quota = Quota::new(1, work).unwrap();
    let limits =
        RateLimitLayer::builder().rule("all", |_: &u32| Some(()), quota).max_wait(patience);
    let store = MemoryStore::builder().clock(clock()).build();
    let retry = RetryLayer::builder(RetryPolicy::new().constant(work)).retry_on::<io::Error>();
    let flights = SingleFlightLayer::builder(|order: &u32| Some(*order)).max_wait(patience);
    let stack = ServiceBuilder::new()
        .layer(flights.clock(clock()).build())
        .layer(IdempotencyLayer::builder(store, |order: &u32| Some(*order)).clock(clock()).build())
        .layer(limits.clock(clock()).build())
        .layer(retry.clock(clock()).build())
        .layer(PaceLayer::builder(quota.with_burst(8)).clock(clock()).build())
        .layer(TimeoutLayer::builder(patience).clock(clock()).build())
        .service(bank.clone());

    let orders = || (0..32).map(|caller| caller % 4);
    let calls =
        orders().map(|order| spawn(stack.clone().oneshot(order).map(Result::unwrap).boxed()));
    assert_eq!(join_all(calls).await, orders().map(|order| order * 100).collect::<Vec<_>>());
    assert_eq!((bank.calls(), bank.in_flight()), (4 + 1, 0));
}

const REAL_WORK: Duration = Duration::from_millis(2);
const VIRTUAL_WORK: Duration = Duration::from_secs(60);

fn on_tokio(call: Call) -> Call {
    tokio::spawn(call).map(Result::unwrap).boxed()
}

#[test]
fn on_the_mini_executor() {
    for seed in 0..50 {
        let executor = MiniExecutor::seeded(seed);
        executor.block_on(check_the_stack(executor.clock(), VIRTUAL_WORK, |call| call));
    }
}

#[test]
fn under_our_block_on() {
    testing::block_on(check_the_stack(Clock::system(), REAL_WORK, |call| call));
}

#[test]
fn on_futures_executor() {
    futures::executor::block_on(check_the_stack(Clock::system(), REAL_WORK, |call| call));
}

#[test]
fn on_smol() {
    smol::block_on(check_the_stack(Clock::system(), REAL_WORK, |call| smol::spawn(call).boxed()));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn on_tokio_with_many_threads() {
    check_the_stack(Clock::system(), REAL_WORK, on_tokio).await;
}

#[cfg(feature = "tokio")]
#[tokio::test(start_paused = true)]
async fn on_paused_tokio() {
    let start = tokio::time::Instant::now();
    check_the_stack(Clock::tokio(), VIRTUAL_WORK, on_tokio).await;
    assert!(start.elapsed() >= 4 * VIRTUAL_WORK, "four orders at one a minute");
}
