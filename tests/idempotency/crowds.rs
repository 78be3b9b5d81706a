//! Who among several waiters is woken, and who asks the store.

use std::io::ErrorKind::TimedOut;

use crate::rig::*;

/// A first run fails at 100 ms and its heir ends as told at 200 ms. Gives the answer that a waiter
/// has by then, when the one ahead of it is no longer polled.
fn behind_a_stalled_waiter(heir: Script) -> Answer {
    let rig = Rig::new([declined(ms(100)), heir.after(ms(100))]);
    let layer = rig.layer();
    let _runners = [rig.start(&layer, "a"), rig.start(&layer, "a")];
    rig.executor.advance(ms(150));
    let mut stalled = rig.call(&layer, ("a", 0));
    assert!(!poll_once(&mut stalled));
    let last = rig.start(&layer, "a");
    assert_eq!(layer.waiter_count(), 2);

    rig.executor.advance(ms(50));
    taken(&last)
}

#[test]
fn an_heirs_result_reaches_every_waiter_at_once() {
    assert_eq!(behind_a_stalled_waiter(Reply::ok(7)).unwrap(), 7);
}

#[test]
fn an_heirs_unknown_outcome_reaches_every_waiter_at_once() {
    assert_eq!(kind(behind_a_stalled_waiter(Reply::err(TimedOut.into()))), OutcomeUnknown);
}

#[test]
fn a_waiter_that_leaves_running_work_wakes_nobody() {
    let rig = Rig::new([ok(7, ms(100))]);
    let layer = rig.layer();
    let [_owner, leaving, staying] = [(); 3].map(|()| rig.start(&layer, "a"));
    leaving.cancel();
    rig.executor.advance(ms(99));
    assert_eq!((layer.waiter_count(), staying.polls()), (1, 1));

    rig.executor.advance(ms(1));
    assert_eq!(taken(&staying).unwrap(), 7);
}

#[test]
fn only_one_waiter_replaces_a_poller_that_is_no_longer_polled() {
    let rig = Rig::new([ok(7, secs(5))]);
    let (there, here) = (rig.layer(), rig.layer());
    let _owner = rig.start(&there, "a");
    let mut poller = rig.call(&here, ("a", 0));
    assert!(!poll_once(&mut poller));
    let _waiters = [(); 5].map(|()| rig.start(&here, "a"));

    let before = rig.store.calls();
    rig.executor.advance(ms(1009));
    assert_eq!(rig.store.calls(), before);
    rig.executor.advance(ms(1));
    assert_eq!(rig.store.calls(), before + 1);
}
