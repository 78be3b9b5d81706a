use std::convert::Infallible;
use std::net::{IpAddr, Ipv6Addr};

use futures::FutureExt;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_steady::rate_limit::{KeyedLimiter, PaceLayer, Quota, RateLimitLayer};
use tower_steady::testing::MiniExecutor;

use crate::bucket::bucket;
use crate::{ms, secs};

const PLENTY: Quota = Quota::per_second(1000);

/// The allocations of 100 calls a millisecond apart, after as many to warm up.
fn allocations(executor: &MiniExecutor, mut call: impl FnMut(IpAddr)) -> u64 {
    let mut round = || {
        let counts = (0..100).map(|n| {
            executor.advance(ms(1));
            allocation_counter::measure(|| call(Ipv6Addr::from_bits(n).into())).count_total
        });
        counts.sum()
    };
    round();
    round()
}

fn through<L>(executor: &MiniExecutor, layer: L, admitted: bool) -> u64
where
    L: Layer<Inner, Service: Service<IpAddr>>,
{
    let mut service = layer.layer(service_fn(|_| std::future::ready(Ok(()))));
    allocations(executor, |address| {
        assert_eq!((&mut service).oneshot(address).now_or_never().unwrap().is_ok(), admitted);
    })
}

type Inner = tower::util::ServiceFn<fn(IpAddr) -> std::future::Ready<Result<(), Infallible>>>;

#[test]
fn buckets_admit_and_refuse_without_allocating() {
    let executor = MiniExecutor::new();
    let bucket = bucket(&executor, PLENTY);
    let keyed = KeyedLimiter::builder(PLENTY).clock(executor.clock()).build();
    let count = allocations(&executor, |address| {
        bucket.acquire().now_or_never().unwrap().unwrap();
        bucket.try_acquire_n(1000).unwrap_err();
        keyed.try_acquire(address).unwrap();
        keyed.try_acquire_n(address, 1000).unwrap_err();
    });
    assert_eq!(count, 0);
}

#[test]
fn layers_admit_without_allocating_and_box_only_the_error_of_a_refusal() {
    let executor = MiniExecutor::new();
    let by_address = |address: &IpAddr| Some(*address);
    let one = RateLimitLayer::builder().rule("one", by_address, PLENTY).clock(executor.clock());
    let four = ["two", "three", "four"]
        .into_iter()
        .fold(one.clone(), |builder, name| builder.rule(name, by_address, PLENTY));
    for builder in [one.clone(), one.clone().max_wait(secs(1)), four] {
        assert_eq!(through(&executor, builder.build(), true), 0);
    }
    let pace = PaceLayer::builder(PLENTY).clock(executor.clock()).build();
    assert_eq!(through(&executor, pace, true), 0);
    assert_eq!(through(&executor, one.cost(|_| 1001).build(), false), 100);
}
