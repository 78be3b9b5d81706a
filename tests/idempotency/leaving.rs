//! Callers that are dropped.

use tower_steady::spawn::Spawner;

use crate::rig::*;

#[test]
fn with_a_spawner_work_whose_caller_left_is_finished_and_recorded() {
    let rig = Rig::new([ok(1, secs(100))]);
    let spawner = rig.executor.spawner();
    let layer = rig.builder().spawner(spawner.clone()).max_wait(secs(200)).build();
    rig.start(&layer, "a").cancel();
    let retry = rig.start(&layer, "a");
    assert_eq!(spawner.running(), 1);
    rig.executor.block_on(spawner.drained());
    assert_eq!(rig.state("a"), Some(RecordState::Done(1)));
    rig.executor.run();
    assert_eq!((taken(&retry).unwrap(), rig.executor.elapsed()), (1, secs(100)));
    assert_eq!(rig.log.take()[..3], ["started attempt=1", "detached", "completed"]);
    rig.assert_idle(&layer);
}

#[test]
fn detached_work_that_fails_or_panics_frees_its_key() {
    for first in [declined(ms(5)), Reply::panic().after(ms(5))] {
        let rig = Rig::new([first, ok(2, ms(0))]);
        let layer = rig.detaching();
        rig.start(&layer, "a").cancel();
        assert_eq!((rig.send(&layer, "a").unwrap(), rig.executor.elapsed()), (2, ms(5)));
    }
}

#[test]
fn work_that_cannot_be_detached_is_unknown_at_once() {
    let spawners: [fn(&MiniExecutor) -> Spawner; 4] = [
        |_| Spawner::none(),
        |executor| executor.spawner().max_tasks(0),
        |_| Spawner::new(drop),
        |_| Spawner::new(|_| panic!("no runtime")),
    ];
    for spawner in spawners {
        let rig = Rig::new([ok(1, secs(1))]);
        let layer = rig.builder().spawner(spawner(&rig.executor)).build();
        let [owner, waiter] = [(); 2].map(|()| rig.start(&layer, "a"));
        owner.cancel();
        rig.executor.run();
        assert_eq!((kind(taken(&waiter)), rig.executor.elapsed()), (OutcomeUnknown, ms(0)));
        assert_eq!((rig.provider.cancelled(), rig.log.count("abandoned")), (1, 1));
        rig.assert_idle(&layer);
    }
}

#[test]
fn detached_work_is_dropped_at_the_maximum_run_time() {
    let rig = Rig::new([Reply::hang()]);
    let layer = rig.detaching();
    rig.start(&layer, "a").cancel();
    rig.executor.run();
    assert_eq!((rig.executor.elapsed(), rig.provider.cancelled()), (secs(600), 1));
    assert_eq!(rig.state("a"), Some(RecordState::Abandoned));
    rig.assert_idle(&layer);
}

#[test]
fn a_future_that_was_never_polled_leaves_no_trace() {
    let rig = Rig::new([]);
    let mut service = rig.layer().layer(rig.provider.clone());
    drop(rig.executor.block_on(service.ready()).unwrap().call(("a", 0)));
    assert_eq!((rig.store.calls(), rig.provider.calls()), (0, 0));
}

#[test]
fn a_caller_that_leaves_during_its_claim_frees_the_key() {
    for detaching in [true, false] {
        let rig = Rig::new([ok(1, ms(0))]);
        let layer = if detaching { rig.detaching() } else { rig.layer() };
        rig.store.inject(StoreFault::DelayReply);
        let caller = rig.start(&layer, "a");
        assert_eq!(rig.state("a"), Some(RecordState::Running));
        caller.cancel();
        rig.executor.run();
        assert_eq!(rig.log.take(), ["released"]);
        assert_eq!(rig.send(&layer, "a").unwrap(), 1);
    }
}

#[test]
fn a_caller_that_leaves_while_the_result_is_written_loses_nothing() {
    let rig = Rig::new([ok(1, ms(0))]);
    let layer = rig.detaching();
    rig.store.inject(None);
    rig.store.inject(StoreFault::Hang);
    rig.start(&layer, "a").cancel();
    rig.executor.run();
    assert_eq!(rig.state("a"), Some(RecordState::Done(1)));
    rig.assert_idle(&layer);
}

#[test]
fn dropping_any_caller_at_any_moment_never_runs_the_work_twice() {
    for (victim, at) in (0..3).flat_map(|victim| (0..60).map(move |at| (victim, at))) {
        let rig = Rig::new([declined(ms(5)), ok(2, ms(5))]);
        let (clock, spawner) = (rig.executor.clock(), rig.executor.spawner());
        let slow = FaultyStore::builder(rig.store.clone(), clock, spawner).max_delay(ms(4)).build();
        let layer = rig.builder_on(slow).spawner(rig.executor.spawner()).build();
        let calls = [(); 3].map(|()| rig.start(&layer, "a"));
        rig.executor.advance(ms(at));
        calls[victim].cancel();
        rig.executor.run();
        rig.assert_idle(&layer);
        assert_eq!(rig.send(&layer, "a").unwrap(), 2, "caller {victim} left at {at} ms");
    }
}

#[cfg(feature = "tokio")]
#[test]
fn a_caller_dropped_outside_its_runtime_abandons_without_a_panic() {
    let rig = Rig::new([Reply::hang()]);
    let layer = rig.builder().spawner(Spawner::tokio()).build();
    let mut call = rig.call(&layer, ("a", 0));
    assert!(!poll_once(&mut call));
    drop(call);
    assert_eq!(rig.state("a"), Some(RecordState::Abandoned));
}
