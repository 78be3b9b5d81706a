//! An operator who clears a key races the work, its retries and other operators.

use crate::rig::*;

/// Work that outlives its lease from 2 s on, and then succeeds.
fn overrunning(rig: &Rig) -> IdempotencyBuilder<Order, u32> {
    rig.builder().lease(secs(1)).max_run_time(secs(1))
}

fn clear_abandoned(rig: &Rig, layer: &Once) -> bool {
    rig.executor.block_on(layer.clear_abandoned("a")).unwrap()
}

#[test]
fn only_abandoned_work_is_cleared_however_often_it_is_asked() {
    let rig = Rig::new([Reply::hang(), ok(2, ms(5))]);
    let layer = rig.layer();
    assert!(!clear_abandoned(&rig, &layer), "there is no record");
    rig.start(&layer, "a").cancel();
    rig.executor.run();
    assert!(clear_abandoned(&rig, &layer));
    assert!(!clear_abandoned(&rig, &layer), "it is free");
    rig.start(&layer, "a");
    assert!(!clear_abandoned(&rig, &layer), "it is running");
    rig.executor.run();
    assert!(!clear_abandoned(&rig, &layer), "it is done");
    assert_eq!(rig.send(&layer, "a").unwrap(), 2);
    rig.assert_idle(&layer);
}

#[test]
fn an_abandoned_rerun_is_cleared_too() {
    let rig = Rig::new([Reply::hang(), Reply::hang()]);
    let layer = rig.builder().rerun_abandoned(true).build();
    for _run in 0..2 {
        rig.start(&layer, "a").cancel();
        rig.executor.run();
    }
    assert!(clear_abandoned(&rig, &layer));
    assert_eq!(rig.state("a"), Some(RecordState::Released));
}

#[test]
fn a_result_that_comes_in_while_the_operator_looks_is_spared() {
    let rig = Rig::new([ok(1, secs(3))]);
    let operator = rig.builder().store_timeout(secs(60)).build();
    rig.start(&overrunning(&rig).build(), "a");
    rig.executor.advance(ms(2999));
    assert_eq!(rig.state("a"), Some(RecordState::Abandoned));
    rig.store.inject(StoreFault::DelayReply);
    assert!(!clear_abandoned(&rig, &operator));
    assert_eq!(rig.send(&operator, "a").unwrap(), 1);
}

#[test]
fn a_rerun_that_starts_while_the_operator_looks_is_left_alone() {
    let rig = Rig::new([Reply::hang(), ok(2, secs(20))]);
    let layer = rig.builder().rerun_abandoned(true).store_timeout(secs(60)).build();
    rig.start(&layer, "a").cancel();
    rig.executor.run();
    rig.store.inject(StoreFault::DelayReply);
    let operator = layer.clone();
    let cleared = rig.executor.spawn(async move { operator.clear_abandoned("a").await.unwrap() });
    rig.executor.run_until_stalled();
    rig.start(&layer, "a");
    rig.executor.run();
    assert_eq!((taken(&cleared), rig.state("a")), (false, Some(RecordState::Done(2))));
}

#[test]
fn a_result_that_comes_after_the_clearing_is_reported_as_lost() {
    let rig = Rig::new([ok(1, secs(3))]);
    let layer = overrunning(&rig).build();
    rig.start(&layer, "a");
    rig.executor.advance(ms(2999));
    assert!(clear_abandoned(&rig, &layer));
    rig.executor.run();
    assert_eq!((rig.state("a"), rig.log.count("lease_lost")), (Some(RecordState::Released), 1));
}
