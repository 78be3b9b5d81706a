use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures::{StreamExt, stream};
use tower::limit::ConcurrencyLimit;

use crate::rig::*;

const MIB: usize = 1 << 20;

fn data(text: impl Into<Bytes>) -> io::Result<Frame<Bytes>> {
    Ok(Frame::data(text.into()))
}

#[test]
fn a_replay_is_the_first_response_less_what_was_only_its_own() {
    const KEPT: [(&str, &str); 3] = [("location", "/v1/charges/1"), ("link", "a"), ("link", "b")];
    const LEFT_OUT: [&str; 7] = [
        "set-cookie",
        "date",
        "keep-alive",
        "x-hop",
        "ratelimit",
        "ratelimit-policy",
        "x-ratelimit-reset",
    ];
    let rig = Rig::new(|_| {
        let fields = KEPT.into_iter().chain(LEFT_OUT.map(|name| (name, "1")));
        let head = Response::builder().status(201).header("connection", "X-Hop");
        let head = fields.fold(head, |head, (name, value)| head.header(name, value));
        let trailers = HeaderMap::from_iter([("checksum".parse().unwrap(), 7.into())]);
        let body = stream::iter([data("rec"), data("eipt"), Ok(Frame::trailers(trailers))]);
        Reply::ok(head.body(frames(body)).unwrap())
    });
    let [first, replay] = [(); 2].map(|()| rig.send(keyed("a")));
    assert_eq!((first.headers.len(), first.is_replay()), (11, false));
    let expected = KEPT.into_iter().chain([("idempotent-replayed", "true")]);
    let expected = expected.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    assert_eq!(replay.headers, expected.collect::<HeaderMap>());
    for got in [first, replay] {
        assert_eq!((got.status, got.body), (201, "receipt".into()));
        assert_eq!(got.trailers.unwrap()["checksum"], "7");
    }
}

#[test]
fn the_handler_reads_the_whole_request_however_it_was_cut() {
    let rig = Rig::new(|request| Reply::ok(Response::new(request.into_body().boxed_unsync())));
    let cut = keyed("a").map(|_| frames(stream::iter([data("1"), data("00")])));
    assert_eq!(rig.send(cut).body, "100");
    assert!(rig.send(keyed("a")).is_replay());
}

#[test]
fn a_request_over_the_limit_gets_413_and_is_not_read_to_its_end() {
    for (set, limit) in [(false, 2 * MIB), (true, 4096)] {
        let rig = Rig::created(|layer| if set { layer.max_request_body(limit) } else { layer });
        let sized = |key, size| rig.send(keyed(key).map(|_| full(vec![0; size]))).brief();
        assert_eq!([sized("a", limit), sized("b", limit + 1)], ["201", "413 request_too_large"]);

        let read = Arc::new(AtomicUsize::new(0));
        let count = read.clone();
        let endless = stream::repeat_with(move || {
            count.fetch_add(1024, Relaxed);
            data(vec![0; 1024])
        });
        assert_eq!(rig.send(keyed("b").map(|_| frames(endless))).status, 413);
        assert_eq!(read.load(Relaxed), limit + 1024);
        let without_key = unkeyed().body(full(vec![0; limit + 1])).unwrap();
        assert_eq!([rig.send(without_key).brief(), sized("b", 1)], ["201", "201"]);
    }
}

#[test]
fn a_request_that_breaks_off_claims_nothing() {
    let rig = Rig::created(|layer| layer);
    let broken = frames(stream::iter([data("1"), Err(io::Error::other("reset"))]));
    assert_eq!(rig.send(keyed("a").map(|_| broken)).brief(), "400 request_unreadable");
    assert_eq!(rig.store.calls(), 0);
}

#[test]
fn a_slow_upload_holds_no_inner_permit() {
    let rig = Rig::created(|layer| layer);
    let service = rig.layer.layer(ConcurrencyLimit::new(rig.handler.clone(), 1));
    let late = stream::once(rig.executor.clock().sleep(ms(100))).map(|()| data("100"));
    let slow = rig.executor.spawn(service.clone().oneshot(keyed("a").map(|_| frames(late))));
    rig.executor.run_until_stalled();
    rig.executor.block_on(service.oneshot(keyed("b"))).unwrap();
    assert_eq!(rig.executor.block_on(slow).unwrap().unwrap().status(), 201);
    assert_eq!(rig.handler.call_times(), [ms(0), ms(100)]);
}

#[test]
fn a_response_too_large_to_keep_arrives_whole_and_never_runs_again() {
    for (set, limit) in [(false, MIB), (true, 10)] {
        for (size, second) in [(limit, "200 replayed"), (limit + 1, "410 response_not_kept")] {
            let body = move || frames(stream::iter([data(vec![1; size - 1]), data("x")]));
            let rig = Rig::with(
                |layer| if set { layer.max_response_body(limit) } else { layer },
                move |_| Reply::ok(Response::new(body())),
            );
            assert_eq!(rig.send(keyed("a")).body.len(), size);
            assert_eq!((rig.send(keyed("a")).brief(), rig.handler.calls()), (second.into(), 1));
            assert_eq!(rig.store.get_ref().byte_count() > MIB, size == MIB);
        }
    }
}

#[test]
fn a_response_still_streaming_at_the_deadline_arrives_whole_and_never_runs_again() {
    for (set, limit) in [(false, ms(1000)), (true, ms(50))] {
        for (takes, second) in
            [(limit - ms(1), "200 replayed"), (limit + ms(1), "410 response_not_kept")]
        {
            let (sender, rest) = futures::channel::mpsc::unbounded();
            let body = std::sync::Mutex::new(Some(frames(rest)));
            let rig = Rig::with(
                |layer| if set { layer.max_response_wait(limit) } else { layer },
                move |_| Reply::ok(Response::new(body.lock().unwrap().take().unwrap())),
            );
            sender.unbounded_send(data("rec")).unwrap();
            let first = rig.start(keyed("a"));
            rig.executor.advance(takes);
            sender.unbounded_send(data("eipt")).unwrap();
            drop(sender);
            assert_eq!(rig.executor.block_on(first).unwrap().unwrap().body, "receipt");
            assert_eq!(rig.send(keyed("a")).brief(), second);
        }
    }
}

#[test]
fn a_response_that_breaks_off_or_panics_never_runs_again() {
    let rig = Rig::new(|_| {
        Reply::ok(Response::new(frames(stream::iter([data("rec"), Err(io::Error::other("cut"))]))))
    });
    assert_eq!(rig.try_send(keyed("a")).unwrap_err().to_string(), "cut");
    assert_eq!(rig.send(keyed("a")).brief(), "410 response_not_kept");

    let rig =
        Rig::new(|_| Reply::ok(Response::new(frames(stream::repeat_with(|| panic!("body"))))));
    assert!(rig.start(keyed("a")).try_take().unwrap().unwrap_err().is_panic());
    assert_eq!(rig.send(keyed("a")).brief(), "500 outcome_unknown");
}
