use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures::FutureExt;
use tower::limit::ConcurrencyLimit;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_steady::retry::{Budget, RetryLayer, RetryPolicy};
use tower_steady::testing::{MockService, Reply};

use crate::support::Fault::{self, Busy, BusyFor, Declined};
use crate::support::{Bench, always, exact, ms};

#[test]
fn a_call_recovers_and_reports_each_step() {
    let bench = Bench::new();
    let replies = [Reply::err(Busy), Reply::err(Busy), Reply::ok(7), Reply::ok(8)];
    let mock = MockService::script(bench.executor.clock(), replies);
    let service = bench.builder(exact()).name("bank").build().layer(mock);
    assert_eq!(bench.executor.block_on(service.clone().oneshot(())), Ok(7));
    assert_eq!(bench.executor.block_on(service.oneshot(())), Ok(8));
    let expected = [
        "bank: retrying attempt=1 duration=100ms",
        "bank: retrying attempt=2 duration=200ms",
        "bank: recovered attempt=3",
    ];
    assert_eq!(bench.events(), expected);
}

#[test]
fn the_caller_gets_the_last_error() {
    for (last, reason) in [(BusyFor(ms(1)), "max_attempts"), (Declined, "not_retryable")] {
        let bench = Bench::new();
        let replies = [Busy, Busy, last].map(Reply::<(), _>::err);
        let service = bench
            .builder(exact())
            .build()
            .layer(MockService::script(bench.executor.clock(), replies));
        assert_eq!(bench.executor.block_on(service.oneshot(())), Err(last));
        assert_eq!(bench.last_event(), format!("retry: gave_up reason={reason} attempt=3"));
    }
}

#[test]
fn a_function_copies_requests_that_are_not_clone() {
    struct Order(u32);
    let bench = Bench::new();
    let mock = MockService::from_fn(bench.executor.clock(), |_: Order| Reply::<(), _>::err(Busy));
    let budget = Budget::builder().percent_of_calls(0).per_second(0).reserve(2).build();
    let copy = |order: &Order| (order.0 < 100).then_some(Order(order.0));
    let service =
        bench.builder(exact()).copy_request(copy).budget(budget).build().layer(mock.clone());

    bench.executor.block_on(service.clone().oneshot(Order(100))).unwrap_err();
    assert_eq!(bench.events(), ["retry: gave_up reason=no_copy attempt=1"]);
    bench.executor.block_on(service.oneshot(Order(1))).unwrap_err();
    assert_eq!(mock.calls(), 1 + 3, "the call with no copy spent nothing");
}

#[test]
fn the_last_attempt_keeps_no_copy() {
    let bench = Bench::new();
    let copies = std::cell::RefCell::new(Vec::new());
    let service = bench.builder(exact()).build().layer(service_fn(|request: Arc<()>| {
        copies.borrow_mut().push(Arc::strong_count(&request));
        async { Err::<(), _>(Busy) }
    }));
    bench.executor.block_on(service.oneshot(Arc::new(()))).unwrap_err();
    assert_eq!(*copies.borrow(), [2, 2, 1]);
}

#[test]
fn each_retry_waits_for_readiness() {
    let bench = Bench::new();
    let mock = always(&bench.executor, Busy);
    let _call = bench
        .executor
        .spawn(bench.builder(exact().max_attempts(2)).build().layer(mock.clone()).oneshot(()));
    bench.executor.run_until_stalled();
    mock.set_ready(false);
    bench.executor.advance(ms(1000));
    mock.set_ready(true);
    bench.executor.run();
    assert_eq!(mock.call_times(), [ms(0), ms(1000)]);
}

#[test]
fn a_readiness_error_ends_the_call() {
    let bench = Bench::new();
    let mock = always(&bench.executor, Busy);
    let call = bench.executor.spawn(bench.builder(exact()).build().layer(mock.clone()).oneshot(()));
    bench.executor.run_until_stalled();
    mock.fail_next_ready(Declined);
    assert_eq!(bench.executor.block_on(call).unwrap(), Err(Declined));
    assert_eq!(bench.last_event(), "retry: gave_up reason=not_ready attempt=1");
}

#[test]
fn a_sleeping_call_holds_no_permit() {
    let bench = Bench::new();
    let mock = always(&bench.executor, Busy);
    let service = bench
        .builder(exact().max_attempts(2))
        .build()
        .layer(ConcurrencyLimit::new(mock.clone(), 1));
    bench
        .executor
        .block_on(futures::future::join_all([service.clone().oneshot(()), service.oneshot(())]));
    assert_eq!(mock.call_times(), [0, 0, 100, 100].map(ms));
}

#[test]
fn dropping_a_sleeping_call_frees_its_timer_and_sends_nothing_more() {
    let bench = Bench::new();
    let mock = always(&bench.executor, Busy);
    let call = bench.executor.spawn(bench.builder(exact()).build().layer(mock.clone()).oneshot(()));
    bench.executor.run_until_stalled();
    assert_eq!((bench.executor.live_timers(), call.polls()), (1, 1));
    call.cancel();
    bench.executor.run();
    assert_eq!((bench.executor.live_timers(), mock.calls()), (0, 1));
}

#[test]
fn endless_retries_with_no_delay_yield_to_the_executor() {
    let bench = Bench::new();
    let policy = exact().constant(ms(0)).max_attempts(u32::MAX);
    let mock = always(&bench.executor, Busy);
    let service = bench.builder(policy).budget(Budget::unlimited()).build().layer(mock.clone());
    assert_eq!(service.oneshot(()).now_or_never(), None);
    assert_eq!(mock.calls(), 1);
}

#[test]
fn a_first_try_success_allocates_nothing() {
    let inner = service_fn(|n: u64| std::future::ready(Ok::<_, Fault>(n)));
    let mut service = RetryLayer::new(RetryPolicy::new().max_elapsed(ms(1000))).layer(inner);
    let mut cx = Context::from_waker(Waker::noop());
    let counted = allocation_counter::measure(|| {
        for n in 0..1000 {
            assert_eq!(service.poll_ready(&mut cx), Poll::Ready(Ok(())));
            assert_eq!(pin!(service.call(n)).poll(&mut cx), Poll::Ready(Ok(n)));
        }
    });
    assert_eq!(counted.count_total, 0);
}
