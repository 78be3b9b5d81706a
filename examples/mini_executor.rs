//! Every kind of layer in one stack, with no Tokio and no real sleeping.
//!
//! `cargo run --example mini_executor [SEED]`. One seed always gives the same run.

use std::io;
use std::time::Duration;

use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_steady::event::Event;
use tower_steady::idempotency::{IdempotencyLayer, MemoryStore};
use tower_steady::rate_limit::{PaceLayer, Quota, RateLimitLayer};
use tower_steady::retry::{RetryLayer, RetryPolicy};
use tower_steady::single_flight::SingleFlightLayer;
use tower_steady::testing::{LossyLayer, MiniExecutor, MockService, NetworkFault, Reply};
use tower_steady::timeout::TimeoutLayer;

const ORDERS: u32 = 4;

#[derive(Clone)]
struct Order {
    id: u32,
    customer: &'static str,
}

fn main() -> Result<(), BoxError> {
    let seed = std::env::args().nth(1).map_or(Ok(7), |text| text.parse());
    let executor = MiniExecutor::seeded(seed.map_err(|_| "the seed must be a whole number")?);
    let clock = || executor.clock();
    let log = || {
        let (clock, start) = (clock(), clock().now());
        move |event: &Event| println!("{:>7.3}s  {event}", (clock.now() - start).as_secs_f64())
    };

    let bank = MockService::from_fn(clock(), |order: Order| {
        Reply::<_, io::Error>::ok(format!("receipt {}", order.id)).after(Duration::from_millis(100))
    });

    let limits = RateLimitLayer::builder().rule(
        "customer",
        |order: &Order| Some(order.customer),
        Quota::per_second(2),
    );
    let store = MemoryStore::builder().clock(clock()).build();
    let once = IdempotencyLayer::builder(store, |order: &Order| Some(order.id))
        .spawner(executor.spawner());
    let server = ServiceBuilder::new()
        .layer(limits.clock(clock()).on_event(log()).build())
        .layer(once.clock(clock()).on_event(log()).build())
        .service(bank.clone());

    let network = LossyLayer::builder(clock(), executor.spawner())
        .max_delay(Duration::from_millis(20))
        .chance(NetworkFault::LoseRequest, 0.15)
        .chance(NetworkFault::LoseReply, 0.3);

    let flights = SingleFlightLayer::builder(|order: &Order| Some(order.id));
    let retry = RetryLayer::builder(RetryPolicy::new().max_attempts(20)).retry_on::<io::Error>();
    let pace = PaceLayer::builder(Quota::per_second(10).with_burst(3));
    let timeout = TimeoutLayer::builder(Duration::from_secs(1));
    let client = ServiceBuilder::new()
        .layer(flights.clock(clock()).on_event(log()).build())
        .layer(retry.clock(clock()).on_event(log()).build())
        .layer(pace.clock(clock()).on_event(log()).build())
        .layer(timeout.clock(clock()).on_event(log()).build())
        .layer(network.build())
        .service(server);

    // The customer clicks twice on each order.
    let clicks = (1..=ORDERS).flat_map(|id| [id, id]);
    let calls: Vec<_> = clicks
        .map(|id| executor.spawn(client.clone().oneshot(Order { id, customer: "shop" })))
        .collect();
    let receipts = calls.into_iter().map(|call| executor.block_on(call)?);
    let receipts = receipts.collect::<Result<Vec<_>, _>>()?;

    println!(
        "\n{} receipts, {ORDERS} orders and {} charges in {:.3?} of virtual time",
        receipts.len(),
        bank.calls(),
        executor.elapsed()
    );
    assert_eq!(bank.calls(), ORDERS as usize);
    Ok(())
}
