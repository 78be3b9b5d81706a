use std::cell::Cell;

use tower::service_fn;

use super::*;

#[test]
fn eight_callers_with_one_key_make_one_execution() {
    let rig = Rig::new([ok(7, 100)]);
    let calls = rig.spawn_many(8, "a");
    assert_eq!(rig.held(), (1, 7));

    rig.finishes_at(ms(100));
    assert_eq!(calls.iter().map(value).collect::<Vec<_>>(), [7; 8]);
    assert_eq!(rig.mock.calls(), 1);
    assert_eq!(rig.events(), [vec!["f: started"], vec!["f: joined"; 7]].concat());
}

#[test]
fn four_keys_run_side_by_side() {
    let rig = Rig::new((0..4).map(|n| ok(n, 100)));
    let calls = ["a", "b", "c", "d", "d", "a"].map(|key| rig.spawn(key));
    assert_eq!(rig.held(), (4, 2));

    rig.finishes_at(ms(100));
    assert_eq!(calls.each_ref().map(value), [0, 1, 2, 3, 3, 0]);
}

#[test]
fn a_request_with_no_key_passes_through() {
    let rig = Rig::new([ok(1, 100), fails(100)]);
    let calls = rig.spawn_many(2, "");
    assert_eq!(rig.held(), (0, 0));

    rig.finishes_at(ms(100));
    assert_eq!(value(&calls[0]), 1);
    assert!(result(&calls[1]).unwrap_err().is::<io::Error>());
    assert!(rig.events().is_empty());
}

#[test]
fn a_later_call_runs_again_even_while_a_waiter_has_yet_to_collect() {
    let rig = Rig::new([ok(1, 100), ok(2, 100)]);
    let (first, slow) = (rig.spawn("a"), rig.call("a"));
    rig.executor.run();
    assert_eq!((value(&first), rig.held()), (1, (0, 0)));

    let later = rig.spawn("a");
    assert_eq!(rig.executor.block_on(slow).unwrap(), 1);
    assert_eq!(rig.held(), (1, 0), "the old flight's end leaves the new one alone");
    rig.finishes_at(ms(200));
    assert_eq!(value(&later), 2);
}

#[test]
fn the_value_is_freed_with_the_last_waiter_though_the_work_leaked_its_waker() {
    let (value, leaked) = (Arc::new(()), Arc::new(Mutex::new(None)));
    let (given, slot) = (value.clone(), leaked.clone());
    let inner = service_fn(move |()| {
        let (value, slot) = (given.clone(), slot.clone());
        std::future::poll_fn(move |cx| {
            *slot.lock().unwrap() = Some(cx.waker().clone());
            Poll::Ready(io::Result::Ok(value.clone()))
        })
    });
    let mut service = SingleFlightLayer::new(|(): &()| Some(1)).layer(inner);
    let mut calls = [(); 3].map(|()| call_now(&mut service, ()));
    assert!(calls[..2].iter_mut().all(|call| poll_once(call).is_ready()));
    drop((calls, service));

    assert_eq!(Arc::strong_count(&value), 1);
    leaked.lock().unwrap().take().unwrap().wake();
}

#[test]
fn a_value_need_not_be_sync_and_the_layer_still_is() {
    fn is_send_and_sync<T: Clone + Send + Sync>(value: T) -> T {
        value
    }
    let inner = service_fn(|n: u8| async move { io::Result::Ok(Cell::new(n)) });
    let layer =
        is_send_and_sync(is_send_and_sync(SingleFlightLayer::builder(|_: &u8| Some(()))).build());
    let mut service = is_send_and_sync(layer.layer(inner));
    let (first, second) = (call_now(&mut service, 1), call_now(&mut service.clone(), 2));

    let shared = std::thread::spawn(|| tower_steady::testing::block_on(second).unwrap());
    assert_eq!(shared.join().unwrap().get(), 1);
    assert_eq!(tower_steady::testing::block_on(first).unwrap().get(), 1);
}

#[test]
fn debug_shows_settings_and_no_key() {
    let rig = Rig::new([Reply::hang()]);
    let call = rig.call("secret");
    let text = format!("{:?} {call:?} {:?}", rig.service(), builder(&rig.executor));
    assert!(text.contains("max_wait: 30s, max_waiters: 100000"), "{text}");
    assert!(text.contains("SingleFlightBuilder") && !text.contains("secret"), "{text}");
}

#[test]
fn the_inner_service_can_be_reached() {
    let mut service = SingleFlightLayer::new(|key: &Request| Some(*key)).layer(Rig::new([]).mock);
    service.get_mut().fail_next_ready(io::Error::other("closed"));
    let Poll::Ready(Err(error)) = poll_once(&mut service.ready()) else { panic!("ready") };
    assert_eq!(error.to_string(), "closed");
    assert_eq!((service.get_ref().calls(), service.into_inner().calls()), (0, 0));
}
