use std::error::Error;

use super::*;
use SingleFlightErrorKind::{TooManyWaiters, WaitTimedOut};

#[test]
fn each_waiter_gives_up_thirty_seconds_after_it_came_and_the_first_caller_never() {
    let rig = Rig::new([ok(1, 60_000)]);
    let (first, early) = (rig.spawn("a"), rig.spawn("a"));
    rig.executor.advance(ms(7_000));
    let late = rig.spawn("a");

    rig.executor.advance(ms(22_999));
    assert_eq!(rig.held(), (1, 2));
    rig.executor.advance(ms(1));
    let error = result(&early).unwrap_err().downcast::<SingleFlightError>().unwrap();
    assert_eq!(error.to_string(), "an identical call was still running after a wait of 30s");
    assert!(error.source().is_none());
    rig.executor.advance(ms(6_999));
    assert_eq!(rig.held(), (1, 1));
    rig.executor.advance(ms(1));
    assert_eq!(kind(&late), WaitTimedOut);

    rig.finishes_at(ms(60_000));
    assert_eq!(value(&first), 1);
    assert_eq!(rig.events()[3..], ["f: refused reason=wait_timed_out duration=30s"; 2]);
}

#[test]
fn the_deadline_survives_spurious_polls_with_other_wakers() {
    let rig = Rig::with(MiniExecutor::new(), [Reply::hang()], |b| b.max_wait(ms(100)));
    let (_first, mut waiter) = (rig.call("a"), rig.call("a"));
    for _ in 0..9 {
        assert!(poll_once(&mut waiter).is_pending());
        rig.executor.advance(ms(10));
    }
    assert!(rig.executor.block_on(waiter).is_err());
    assert_eq!(rig.executor.elapsed(), ms(100));
}

#[test]
fn the_deadline_counts_from_the_call_whoever_is_polled_first() {
    let rig = Rig::with(MiniExecutor::new(), [Reply::hang()], |b| b.max_wait(ms(100)));
    let (_first, early) = (rig.call("a"), rig.call("a"));
    rig.executor.advance(ms(50));
    let _late = rig.spawn("a");
    rig.executor.advance(ms(10));

    assert!(rig.executor.block_on(early).is_err());
    assert_eq!(rig.executor.elapsed(), ms(100));
}

#[test]
fn a_waiter_that_took_over_has_no_deadline() {
    let rig = Rig::with(MiniExecutor::new(), [fails(50), ok(2, 500)], |b| b.max_wait(ms(100)));
    let calls = rig.spawn_many(3, "a");
    rig.finishes_at(ms(550));
    assert_eq!((value(&calls[1]), kind(&calls[2])), (2, WaitTimedOut));
}

#[test]
fn extreme_deadlines_neither_hang_nor_panic() {
    let rig = Rig::with(MiniExecutor::new(), [ok(1, 10)], |b| b.max_wait(Duration::ZERO));
    let calls = rig.spawn_many(2, "a");
    rig.executor.run_until_stalled();
    assert_eq!(kind(&calls[1]), WaitTimedOut);

    let unbounded = |b: Builder| b.max_wait(Duration::MAX).max_waiters(usize::MAX);
    let rig = Rig::with(MiniExecutor::new(), [ok(1, 1 << 40)], unbounded);
    let calls = rig.spawn_many(2, "a");
    rig.finishes_at(ms(1 << 40));
    assert_eq!(value(&calls[1]), 1);
}

#[test]
fn a_full_flight_refuses_at_once_until_a_waiter_leaves() {
    let rig = Rig::with(MiniExecutor::new(), [ok(1, 100), ok(2, 100)], |b| b.max_waiters(2));
    let calls = rig.spawn_many(4, "a");
    let other_key = rig.spawn_many(3, "b");
    rig.executor.run_until_stalled();
    let error = result(&calls[3]).unwrap_err().downcast::<SingleFlightError>().unwrap();
    assert_eq!(error.kind(), TooManyWaiters);
    assert_eq!(error.to_string(), "an identical call is running and has its limit of 2 waiters");
    assert_eq!(rig.events()[3], "f: refused reason=too_many_waiters");

    calls[1].cancel();
    rig.executor.run_until_stalled();
    let admitted = rig.spawn("a");
    rig.finishes_at(ms(100));
    assert_eq!((value(&admitted), value(&other_key[2])), (1, 2));
}
