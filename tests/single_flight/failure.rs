use std::error::Error;

use tower::limit::ConcurrencyLimit;
use tower::service_fn;

use super::*;

#[test]
fn an_error_goes_to_its_own_caller_and_one_waiter_runs_for_the_rest() {
    for seed in 0..20 {
        let rig = Rig::with(MiniExecutor::seeded(seed), [fails(100), ok(2, 100)], |b| b);
        let calls = rig.spawn_many(5, "a");
        rig.executor.advance(ms(150));
        assert_eq!(rig.held(), (1, 3), "seed {seed}");
        let late = rig.spawn("a");

        rig.finishes_at(ms(200));
        assert!(result(&calls[0]).unwrap_err().is::<io::Error>(), "seed {seed}");
        assert!(calls[1..].iter().chain([&late]).all(|call| value(call) == 2), "seed {seed}");
        assert_eq!(rig.events().iter().filter(|event| *event == "f: took_over").count(), 1);
    }
}

#[test]
fn a_failure_is_not_kept() {
    let rig = Rig::new([fails(100), ok(2, 100)]);
    assert!(rig.executor.block_on(rig.call("a")).is_err());
    assert_eq!(rig.executor.block_on(rig.call("a")).unwrap(), 2);
    rig.finishes_at(ms(200));
}

#[test]
fn when_all_work_fails_each_caller_gets_its_own_error_in_turn() {
    let rig = Rig::new((0..3).map(|n| Reply::err(io::Error::other(n.to_string())).after(ms(10))));
    let calls = rig.spawn_many(3, "a");
    rig.finishes_at(ms(30));
    let errors: Vec<_> = calls.iter().map(|call| result(call).unwrap_err().to_string()).collect();
    assert_eq!(errors, ["0", "1", "2"]);
}

#[test]
fn a_panic_goes_to_its_own_caller_and_hands_over_whoever_drove_the_work() {
    for (seed, share_errors) in (0..20).map(|seed| (seed, seed % 2 == 0)) {
        let replies = [Reply::panic().after(ms(100)), ok(2, 100)];
        let rig = Rig::with(MiniExecutor::seeded(seed), replies, |b| b.share_errors(share_errors));
        let calls = rig.spawn_many(3, "a");

        rig.finishes_at(ms(200));
        assert!(panicked(&calls[0]), "seed {seed}");
        assert_eq!((value(&calls[1]), value(&calls[2])), (2, 2), "seed {seed}");
    }
}

#[test]
fn an_error_waits_for_its_caller_while_the_others_move_on() {
    let rig = Rig::new([fails(100), ok(2, 100)]);
    let (unpolled, waiter) = (rig.call("a"), rig.spawn("a"));
    rig.finishes_at(ms(200));
    assert_eq!(value(&waiter), 2);
    assert_eq!(rig.executor.block_on(unpolled).unwrap_err().to_string(), "down");
}

#[test]
fn a_failure_whose_caller_left_reaches_nobody_else() {
    for failure in [fails(100), Reply::panic().after(ms(100))] {
        let rig = Rig::new([failure, ok(2, 100)]);
        let (first, waiter) = (rig.call("a"), rig.spawn("a"));
        drop(first);
        rig.finishes_at(ms(200));
        assert_eq!(value(&waiter), 2);
    }
}

#[test]
fn a_panic_in_the_inner_call_leaves_no_flight() {
    let rig = Rig::new([]);
    let call = rig.executor.spawn(rig.service().oneshot("a"));
    rig.finishes_at(ms(0));
    assert!(panicked(&call));
}

#[test]
fn a_panic_in_cloning_the_value_counts_as_the_works_own() {
    struct Brittle(u8);
    impl Clone for Brittle {
        fn clone(&self) -> Self {
            assert_ne!(self.0, 0);
            Self(self.0)
        }
    }
    for order in [[0, 1], [1, 0]] {
        let executor = MiniExecutor::new();
        let inner = service_fn(|n| async move { io::Result::Ok(Brittle(n)) });
        let mut service = SingleFlightLayer::new(|_: &u8| Some(())).layer(inner);
        let mut calls = [0, 1].map(|n| Some(call_now(&mut service, n)));
        let tasks = order.map(|n| executor.spawn(calls[n].take().unwrap()));
        executor.run();
        assert!(panicked(&tasks[order[0]]));
        assert_eq!(result(&tasks[order[1]]).unwrap().0, 1);
    }
}

#[test]
fn share_errors_gives_one_failure_to_everybody() {
    let rig = Rig::with(MiniExecutor::new(), [fails(100), ok(2, 0)], |b| b.share_errors(true));
    let calls = rig.spawn_many(3, "a");
    rig.finishes_at(ms(100));

    for call in &calls {
        let error = result(call).unwrap_err().downcast::<SingleFlightError>().unwrap();
        assert_eq!(error.kind(), SingleFlightErrorKind::Shared);
        assert_eq!(error.to_string(), "the shared call failed");
        assert!(error.source().unwrap().is::<io::Error>());
    }
    assert_eq!(rig.executor.block_on(rig.call("a")).unwrap(), 2);
}

#[test]
fn a_waiter_that_takes_over_waits_for_readiness_and_hands_on_if_that_fails() {
    let rig = Rig::new([fails(100), ok(2, 100)]);
    let calls = rig.spawn_many(3, "a");
    rig.mock.set_ready(false);
    rig.executor.advance(ms(500));
    rig.mock.fail_next_ready(io::Error::other("closed"));
    rig.mock.set_ready(true);

    rig.finishes_at(ms(600));
    assert_eq!(result(&calls[1]).unwrap_err().to_string(), "closed");
    assert_eq!(value(&calls[2]), 2);
}

#[test]
fn waiters_and_failed_work_hold_no_inner_permit() {
    let rig =
        Rig::with(MiniExecutor::new(), [fails(100), ok(2, 100), ok(3, 100)], |b| b.max_waiters(1));
    let service = rig.layer.layer(ConcurrencyLimit::new(rig.mock.clone(), 2));
    let mut kept = [(); 4].map(|()| service.clone());
    let unpolled = call_now(&mut kept[0], "a");
    let waiter = rig.executor.spawn(call_now(&mut kept[1], "a"));
    let _refused = call_now(&mut kept[2], "a");
    let other = rig.executor.spawn(call_now(&mut kept[3], "b"));
    assert!(poll_once(&mut kept[3].ready()).is_pending(), "the two running calls hold the permits");
    let _ = std::mem::replace(&mut kept[3], service.clone());

    rig.finishes_at(ms(200));
    assert_eq!((value(&other), value(&waiter)), (2, 3));
    drop(unpolled);
}
