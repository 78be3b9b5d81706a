use std::cell::RefCell;
use std::future::{pending, ready};
use std::rc::Rc;

use futures::future::join_all;
use tower_steady::single_flight::FlightGroup;

use super::*;

/// Spawns three calls with one key, whose closures each take the next of `replies`.
fn three_calls(
    share_errors: bool,
    replies: impl IntoIterator<Item = Reply<u32, io::Error>>,
) -> (Rig, FlightGroup<u32>, [Call; 3]) {
    let rig = Rig::new(replies);
    let builder = FlightGroup::builder().clock(rig.executor.clock()).max_wait(ms(1_000));
    let group = builder.clone().share_errors(share_errors).build();
    let calls = [(); 3].map(|()| {
        let mock = rig.mock.clone();
        rig.executor.spawn(group.clone().run("a", || mock.oneshot("a")))
    });
    rig.executor.run_until_stalled();
    (rig, group, calls)
}

#[test]
fn closures_that_borrow_share_one_run_for_each_key() {
    let executor = MiniExecutor::new();
    let (clock, ran) = (executor.clock(), Rc::new(RefCell::new(Vec::new())));
    let group = FlightGroup::builder().clock(clock.clone()).build();
    let (clock, ran) = (&clock, &ran);
    let run = |(n, key)| {
        group.run(key, move || async move {
            ran.borrow_mut().push(n);
            clock.sleep(ms(100)).await;
            io::Result::Ok(n)
        })
    };
    let calls = join_all(["a", "b", "a", "b"].into_iter().enumerate().map(run));
    assert_eq!(group.flight_count(), 0, "nothing happens before the first poll");

    let values: Vec<_> = executor.block_on(calls).into_iter().map(Result::unwrap).collect();
    assert_eq!((values, ran.take(), executor.elapsed()), (vec![0, 1, 0, 1], vec![0, 1], ms(100)));
    assert_eq!(group.flight_count(), 0);
}

#[test]
fn after_an_error_or_a_panic_one_waiter_runs_its_closure() {
    let (rig, group, calls) =
        three_calls(false, [fails(100), Reply::panic().after(ms(100)), ok(3, 100)]);
    assert_eq!((group.flight_count(), group.waiter_count()), (1, 2));
    rig.finishes_at(ms(300));
    assert!(result(&calls[0]).unwrap_err().is::<io::Error>());
    assert!(panicked(&calls[1]));
    assert_eq!((value(&calls[2]), group.flight_count()), (3, 0));
}

#[test]
fn work_ends_with_its_caller_and_one_waiter_runs_its_closure() {
    let (rig, _, calls) = three_calls(false, [ok(1, 100), ok(2, 100)]);
    rig.executor.advance(ms(40));
    calls[0].cancel();
    rig.finishes_at(ms(140));
    assert_eq!((value(&calls[1]), value(&calls[2]), rig.mock.cancelled()), (2, 2, 1));
}

#[test]
fn errors_can_be_shared_and_waiters_have_a_deadline() {
    let (rig, _, calls) = three_calls(true, [fails(100)]);
    rig.finishes_at(ms(100));
    assert_eq!(calls.each_ref().map(kind), [SingleFlightErrorKind::Shared; 3]);

    let (rig, _, calls) = three_calls(false, [ok(1, 5_000)]);
    rig.executor.advance(ms(1_000));
    assert_eq!(kind(&calls[1]), SingleFlightErrorKind::WaitTimedOut);
    rig.finishes_at(ms(5_000));
    assert_eq!(value(&calls[0]), 1);
}

#[test]
fn a_full_flight_refuses_without_running_the_closure() {
    let group = FlightGroup::builder().max_waiters(0).build();
    let mut first = group.run(1, std::future::pending::<io::Result<()>>);
    assert!(poll_once(&mut first).is_pending());

    let mut second = group.run(1, || -> std::future::Ready<io::Result<()>> { panic!("ran") });
    let Poll::Ready(Err(error)) = poll_once(&mut second) else { panic!("not refused") };
    assert!(error.is::<SingleFlightError>());
}

#[test]
fn a_newcomer_takes_over_at_once_when_the_waiter_who_was_woken_is_not_polled() {
    let executor = MiniExecutor::new();
    let group = FlightGroup::builder().clock(executor.clock()).build();
    let mut stalled = [(); 2].map(|()| Box::pin(group.run("a", pending::<io::Result<u32>>)));
    assert!(stalled.iter_mut().all(|call| poll_once(call).is_pending()));
    let [first, mut waiter] = stalled;
    drop(first);

    let mut newcomer = Box::pin(group.run("a", || ready(io::Result::Ok(1))));
    assert!(matches!(poll_once(&mut newcomer), Poll::Ready(Ok(1))));
    assert!(matches!(poll_once(&mut waiter), Poll::Ready(Ok(1))));
}
