use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::io;

use bytes::Bytes;
use futures::channel::mpsc;
use futures::{FutureExt, stream};
use http::{HeaderMap, Request};
use http_body::{Body, Frame};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_steady::http::client::{RequestBody, RetryBuilder};
use tower_steady::retry::StopReason::{self, *};
use tower_steady::testing::MiniExecutor;

use crate::support::{attempts, ms, response, retry};

type Upload<E = BoxError> = UnsyncBoxBody<Bytes, E>;

fn streamed(frames: Vec<Frame<Bytes>>) -> Upload {
    StreamBody::new(stream::iter(frames.into_iter().map(Ok))).boxed_unsync()
}

fn data(chunks: &[&'static str]) -> Vec<Frame<Bytes>> {
    chunks.iter().map(|chunk| Frame::data(Bytes::from(*chunk))).collect()
}

/// PUTs `body` to a server that gives each attempt's number and body to `read`, then answers 503.
fn put<B: RequestBody>(
    builder: RetryBuilder,
    body: B,
    read: impl AsyncFn(u32, B),
) -> (u32, StopReason) {
    let executor = MiniExecutor::new();
    let attempt = Cell::new(0);
    let server = service_fn(|request: Request<B>| async {
        read(attempt.replace(attempt.get() + 1) + 1, request.into_body()).await;
        Ok::<_, io::Error>(response(503, &[]))
    });
    let service = builder.clock(executor.clock()).build().layer(server);
    attempts(&executor.block_on(service.oneshot(Request::put("/").body(body).unwrap())).unwrap())
}

#[test]
fn a_stream_is_replayed_with_its_trailers_however_much_was_read_before() {
    for seed in 0..200 {
        let mut rng = StdRng::seed_from_u64(seed);
        let chunks: Vec<Bytes> = (0..rng.next_u32() % 6)
            .map(|_| (0..rng.next_u32() % 9).map(|_| rng.next_u32() as u8).collect())
            .collect();
        let trailers = HeaderMap::from_iter([(http::header::ETAG, seed.into())]);
        let frames =
            chunks.iter().cloned().map(Frame::data).chain([Frame::trailers(trailers.clone())]);
        let read_early = [rng.next_u32() % 9, rng.next_u32() % 9];

        let ended = put(retry(), streamed(frames.collect()), async |attempt, mut body: Upload| {
            if let Some(frames) = read_early.get(attempt as usize - 1) {
                for _ in 0..*frames {
                    body.frame().await;
                }
                return;
            }
            let whole = body.collect().await.unwrap();
            assert_eq!(whole.trailers(), Some(&trailers), "seed {seed}");
            assert_eq!(whole.to_bytes(), chunks.concat(), "seed {seed}");
        });
        assert_eq!(ended, (3, MaxAttempts), "seed {seed}");
    }
}

#[test]
fn the_length_and_the_end_of_a_stream_survive() {
    let ended = put(
        retry(),
        Full::new(Bytes::from("hello")).boxed_unsync(),
        async |_, mut body: Upload<Infallible>| {
            assert_eq!((body.size_hint().exact(), body.is_end_stream()), (Some(5), false));
            body.frame().await;
            assert_eq!((body.size_hint().exact(), body.is_end_stream()), (Some(0), true));
        },
    );
    assert_eq!(ended.0, 3);
    assert_eq!(
        put(retry(), Upload::default(), async |_, body: Upload| assert!(body.is_end_stream())).0,
        3
    );
}

#[test]
fn a_stream_over_the_limit_is_sent_once_whole() {
    let read =
        async |_, body: Upload| assert_eq!(body.collect().await.unwrap().to_bytes(), "abcdef");
    let with_limit =
        |limit| put(retry().max_request_body(limit), streamed(data(&["ab", "cd", "ef"])), read);
    assert_eq!([6, usize::MAX].map(with_limit), [(3, MaxAttempts); 2]);
    assert_eq!([5, 3, 0].map(with_limit), [(1, NoCopy); 3]);
}

#[test]
fn the_default_limit_is_one_mebibyte() {
    let send = |size| {
        let body = Full::new(Bytes::from(vec![0; size])).boxed_unsync();
        put(retry(), body, async |_, body: Upload<Infallible>| {
            assert_eq!(body.collect().await.unwrap().to_bytes().len(), size);
        })
    };
    assert_eq!([1 << 20, (1 << 20) + 1].map(send), [(3, MaxAttempts), (1, NoCopy)]);
}

#[test]
fn a_stream_that_outgrows_the_limit_on_a_retry_is_still_whole() {
    let body = streamed(data(&["ab", "cd", "ef", "gh"]));
    let ended =
        put(retry().max_request_body(3), body, async |attempt, mut body: Upload| match attempt {
            1 => drop(body.frame().await),
            _ => assert_eq!(body.collect().await.unwrap().to_bytes(), "abcdefgh"),
        });
    assert_eq!(ended, (2, NoCopy));
}

#[test]
fn a_stream_over_the_limit_is_not_held_in_memory() {
    let chunks = (0..100).map(|_| Ok(Frame::data(Bytes::from(vec![0; 100_000]))));
    let body: Upload = StreamBody::new(stream::iter(chunks)).boxed_unsync();
    let builder = retry().max_request_body(250_000);
    let counted = allocation_counter::measure(|| {
        put(builder, body, async |_, mut body: Upload| while body.frame().await.is_some() {});
    });
    assert!(counted.bytes_max < 400_000, "{counted:?}");
}

#[test]
fn a_body_in_memory_is_not_copied_and_has_no_limit() {
    let bytes = Bytes::from(vec![7; 2 << 20]);
    let ended = put(retry(), Full::new(bytes.clone()), async |_, body: Full<Bytes>| {
        assert_eq!(body.into_inner().unwrap().as_ptr(), bytes.as_ptr());
    });
    assert_eq!(ended.0, 3);

    #[cfg(feature = "reqwest-0_13")]
    {
        let ended =
            put(retry(), reqwest::Body::from(bytes.clone()), async |_, body: reqwest::Body| {
                assert_eq!(body.as_bytes().unwrap().as_ptr(), bytes.as_ptr());
            });
        assert_eq!(ended.0, 3);
    }
}

#[test]
fn a_stream_that_fails_is_not_sent_again() {
    let frames = [Ok(Frame::data(Bytes::from("ab"))), Err(BoxError::from("disk"))];
    let ended = put(
        retry(),
        StreamBody::new(stream::iter(frames)).boxed_unsync(),
        async |_, body: Upload| {
            assert_eq!(body.collect().await.unwrap_err().to_string(), "disk");
        },
    );
    assert_eq!(ended, (1, NoCopy));
}

#[test]
fn an_upload_that_was_answered_early_is_cut_off_and_steals_nothing() {
    let executor = MiniExecutor::new();
    let uploads = RefCell::new(Vec::new());
    let server = service_fn(|request: Request<Upload>| {
        uploads.borrow_mut().push(executor.spawn(request.into_body().collect()));
        executor.clock().sleep(ms(10)).map(|()| Ok::<_, io::Error>(response(503, &[])))
    });
    let (source, frames) = mpsc::unbounded();
    let send =
        |chunk: &'static str| source.unbounded_send(Ok(Frame::data(Bytes::from(chunk)))).unwrap();
    send("ab");
    let request = Request::put("/").body(StreamBody::new(frames).boxed_unsync()).unwrap();
    executor
        .block_on(retry().clock(executor.clock()).build().layer(server).oneshot(request))
        .unwrap();
    send("cd");
    drop(source);

    let results = uploads.take().into_iter().map(|upload| executor.block_on(upload).unwrap());
    let bodies: Vec<_> = results.map(|result| result.ok().map(|whole| whole.to_bytes())).collect();
    assert_eq!(
        bodies,
        [None, None, Some(Bytes::from("abcd"))],
        "the last upload outlives the call"
    );
}

#[test]
fn a_superseded_body_that_cannot_fail_never_looks_complete() {
    let old = RefCell::new(Vec::new());
    put(
        retry(),
        Full::new(Bytes::from("hello")).boxed_unsync(),
        async |_, body: Upload<Infallible>| {
            old.borrow_mut().push(body);
        },
    );
    let first = &mut old.borrow_mut()[0];
    assert!(first.frame().now_or_never().is_none() && !first.is_end_stream());
}

#[test]
fn an_old_attempt_reading_on_another_thread_never_corrupts_the_next() {
    let expected: Vec<u8> = (0..=255).collect();
    for _ in 0..100 {
        let frames = expected.iter().map(|byte| Frame::data(Bytes::from(vec![*byte])));
        let readers = RefCell::new(Vec::new());
        put(retry(), streamed(frames.collect()), async |_, body: Upload| {
            readers
                .borrow_mut()
                .push(std::thread::spawn(|| tower_steady::testing::block_on(body.collect())));
        });
        let mut results = readers.take().into_iter().rev().map(|reader| reader.join().unwrap());
        assert_eq!(results.next().unwrap().unwrap().to_bytes(), expected);
        results.flatten().for_each(|whole| assert_eq!(whole.to_bytes(), expected));
    }
}
