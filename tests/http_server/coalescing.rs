//! Which requests share an execution, and what they get from it.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use futures::StreamExt;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName};
use http_body::{Body as _, Frame};
use http_body_util::StreamBody;
use http_body_util::combinators::UnsyncBoxBody;
use tower::Layer;
use tower_steady::http::Body;
use tower_steady::http::server::{Scope, SingleFlightBuilder, SingleFlightLayer};
use tower_steady::testing::{JoinHandle, MockService, Reply};
use tower_steady::time::Clock;

use super::*;

/// Like axum's and tonic's, it is not `Sync`.
pub(crate) type Stream = UnsyncBoxBody<Bytes, io::Error>;
pub(crate) type Answer = Response<Body<Stream>>;

/// A body of unknown length that yields each frame after its delay in milliseconds.
pub(crate) fn stream(clock: &Clock, frames: Vec<(u64, io::Result<Frame<Bytes>>)>) -> Stream {
    let clock = clock.clone();
    StreamBody::new(futures::stream::iter(frames).then(move |(delay, frame)| {
        let clock = clock.clone();
        async move {
            clock.sleep(ms(delay)).await;
            frame
        }
    }))
    .boxed_unsync()
}

pub(crate) fn data(text: &str) -> io::Result<Frame<Bytes>> {
    Ok(Frame::data(text.to_owned().into()))
}

pub(crate) fn whole(text: impl Into<Bytes>) -> Stream {
    http_body_util::Full::new(text.into()).map_err(|never| match never {}).boxed_unsync()
}

/// A handler that takes 100 ms, behind the layer.
pub(crate) struct Rig {
    pub(crate) executor: MiniExecutor,
    pub(crate) events: Events,
    pub(crate) mock: MockService<Request<String>, Response<Stream>, io::Error>,
    layer: SingleFlightLayer,
}

impl Rig {
    /// `respond` gets the clock and the number of the execution.
    pub(crate) fn new(
        builder: SingleFlightBuilder,
        respond: impl Fn(&Clock, usize) -> io::Result<Response<Stream>> + Send + Sync + 'static,
    ) -> Self {
        let (executor, events, runs) =
            (MiniExecutor::new(), Events::default(), AtomicUsize::new(0));
        let clock = executor.clock();
        let layer = builder.clock(clock.clone()).on_event(events.listener()).build();
        let mock = MockService::from_fn(clock.clone(), move |_| {
            respond(&clock, runs.fetch_add(1, SeqCst))
                .map_or_else(Reply::err, Reply::ok)
                .after(ms(100))
        });
        Self { executor, events, mock, layer }
    }

    /// Answers with `headers`, and the number of the execution as the body.
    pub(crate) fn answering(
        builder: SingleFlightBuilder,
        headers: &[(&'static str, &'static str)],
    ) -> Self {
        let headers = headers.to_vec();
        Self::new(builder, move |_, run| {
            let response = headers.iter().fold(Response::builder(), |r, (k, v)| r.header(*k, *v));
            Ok(response.body(whole(run.to_string())).unwrap())
        })
    }

    fn spawn(&self, request: Request<String>) -> JoinHandle<io::Result<Answer>> {
        self.executor.spawn(self.layer.layer(self.mock.clone()).oneshot(request))
    }

    pub(crate) fn together<const N: usize>(&self, requests: [Builder; N]) -> [Answer; N] {
        let calls = requests.map(|request| self.spawn(empty(request)));
        self.executor.run();
        assert_eq!((self.layer.flight_count(), self.layer.waiter_count()), (0, 0));
        calls.map(|call| call.try_take().unwrap().unwrap().unwrap())
    }

    pub(crate) fn read(&self, answer: Answer) -> io::Result<Bytes> {
        Ok(self.executor.block_on(answer.into_body().collect())?.to_bytes())
    }
}

pub(crate) fn public() -> SingleFlightBuilder {
    SingleFlightLayer::builder(Scope::public())
}

/// Whether two concurrent requests share one execution. Neither may wait longer for it.
fn shared(builder: SingleFlightBuilder, a: Builder, b: Builder) -> bool {
    let rig = Rig::answering(builder, &[]);
    let [a, b] = rig.together([a, b]).map(text);
    assert_eq!(rig.executor.elapsed(), ms(100));
    a == b
}

#[test]
fn identical_gets_and_heads_share_whatever_their_ids_and_field_order() {
    assert!(shared(public(), get("/a?b").method("HEAD"), get("/a?b").method("HEAD")));
    let one = get("/").header("a", "1").header("b", "2").header("traceparent", "x");
    let other = get("/").header("X-Request-Id", "y").header("B", "2").header("A", "1");
    assert!(shared(public(), one, other));
}

#[test]
fn requests_that_differ_in_anything_else_do_not_share() {
    let with = |name, value| get("/").header(name, value);
    for (a, b) in [
        (get("/a"), get("/b")),
        (get("/?a"), get("/?b")),
        (get("/"), get("/").method("HEAD")),
        (get("http://a.test/"), get("http://b.test/")),
        (get("http://a.test/"), get("https://a.test/")),
        (with("host", "a.test"), with("host", "b.test")),
        (with("authorization", "a"), with("authorization", "b")),
        (with("cookie", "a"), get("/")),
        (with("range", "bytes=0-1"), get("/")),
        (with("a", "bc"), with("ab", "c")),
        (with("a", "1").header("a", "2"), with("a", "2").header("a", "1")),
    ] {
        let case = format!("{a:?} and {b:?}");
        assert!(!shared(public(), a, b), "{case}");
    }
}

#[test]
fn writes_upgrades_and_requests_with_a_body_pass_through() {
    for method in ["POST", "PUT", "DELETE", "OPTIONS"] {
        assert!(!shared(public(), get("/").method(method), get("/").method(method)));
    }
    let upgrade = || get("/").header("upgrade", "websocket");
    assert!(!shared(public(), upgrade(), upgrade()));

    let rig = Rig::answering(public(), &[]);
    let _calls = ["a", "b"].map(|query| rig.spawn(get("/").body(query.into()).unwrap()));
    rig.executor.run();
    assert_eq!(rig.mock.calls(), 2);
}

#[test]
fn scopes_are_kept_apart_and_a_request_with_none_runs_alone() {
    let by_account = || SingleFlightLayer::builder(Scope::extension::<u64>());
    let account = |id: u64| get("/").extension(id);
    assert!(shared(by_account(), account(1), account(1)));
    assert!(!shared(by_account(), account(1), account(2)));

    let rig = Rig::answering(SingleFlightLayer::builder(Scope::header(AUTHORIZATION)), &[]);
    assert_eq!(rig.together([get("/"), get("/")]).map(text), ["0", "1"]);
    assert_eq!(rig.events.count("not_shared reason=no_scope"), 2);
}

#[test]
fn more_headers_can_be_ignored() {
    let via = |address| get("/").header("x-forwarded-for", address);
    assert!(!shared(public(), via("192.0.2.1"), via("192.0.2.2")));
    let ignoring = public().ignore_header(HeaderName::from_static("x-forwarded-for"));
    assert!(shared(ignoring, via("192.0.2.1"), via("192.0.2.2")));
}

#[test]
fn a_copy_has_all_but_what_belongs_to_the_first_caller() {
    let rig = Rig::new(public(), |clock, _| {
        let trailers = HeaderMap::from_iter([("sum".parse().unwrap(), 3.into())]);
        let frames = vec![(0, data("a")), (5, data("")), (0, data("b")), (0, data("c"))];
        let frames = frames.into_iter().chain([(5, Ok(Frame::trailers(trailers)))]).collect();
        let response = Response::builder().status(503).extension(7_u8);
        let headers = [
            ("link", "1"),
            ("link", "2"),
            ("x-correlation-id", "made by the handler"),
            ("x-request-id", "first"),
            ("connection", "close, X-Hop"),
            ("x-hop", "1"),
            ("keep-alive", "timeout=5"),
            ("ratelimit", "\"a\";r=1"),
            ("x-ratelimit-remaining", "1"),
        ];
        let response = headers.into_iter().fold(response, |response, (k, v)| response.header(k, v));
        Ok(response.body(stream(clock, frames)).unwrap())
    });
    let [own, copy] =
        rig.together(["first", "second"].map(|id| get("/").header("x-request-id", id)));
    assert_eq!((own.headers().len(), own.extensions().get()), (9, Some(&7_u8)));
    let mut names: Vec<_> = copy.headers().iter().map(|(name, _)| name.as_str()).collect();
    names.sort_unstable();
    assert_eq!((names, copy.extensions().len()), (vec!["link", "link", "x-correlation-id"], 0));

    for answer in [own, copy] {
        assert_eq!(answer.status(), 503);
        assert_eq!(answer.body().size_hint().exact(), None, "a length would lose the trailers");
        let body = block_on(answer.into_body().collect()).unwrap();
        assert_eq!(body.trailers().unwrap()["sum"], "3");
        assert_eq!(body.to_bytes(), "abc");
    }
    assert_eq!((rig.mock.calls(), rig.executor.elapsed()), (1, ms(110)));
}

#[test]
fn a_body_of_one_chunk_is_never_copied() {
    let chunk = Bytes::from(vec![b'x'; 100]);
    let start = chunk.as_ptr();
    let rig = Rig::new(public(), move |_, _| Ok(Response::new(whole(chunk.clone()))));
    for answer in rig.together([get("/"), get("/")]) {
        let mut body = Box::pin(answer.into_body());
        assert_eq!((body.size_hint().exact(), body.is_end_stream()), (Some(100), false));
        assert_eq!(block_on(body.frame()).unwrap().unwrap().into_data().unwrap().as_ptr(), start);
        assert!(body.is_end_stream());
    }
}

#[test]
fn the_waiters_finish_a_handler_whose_client_left() {
    let rig = Rig::answering(public(), &[]);
    let calls = [(); 2].map(|()| rig.spawn(empty(get("/"))));
    rig.executor.advance(ms(50));
    assert_eq!((rig.layer.flight_count(), rig.layer.waiter_count()), (1, 1));
    calls[0].cancel();
    rig.executor.run();
    assert_eq!(text(calls[1].try_take().unwrap().unwrap().unwrap()), "0");
    assert_eq!(rig.executor.elapsed(), ms(100));
}

#[test]
fn an_inner_error_or_a_broken_body_goes_to_its_caller_and_one_waiter_takes_over() {
    let rig = Rig::new(public(), |clock, run| match run {
        0 => Err(io::Error::other("down")),
        1 => Ok(Response::new(stream(
            clock,
            vec![(0, data("par")), (0, Err(io::Error::other("cut")))],
        ))),
        _ => Ok(Response::new(whole("whole"))),
    });
    let calls = [(); 4].map(|()| rig.spawn(empty(get("/"))));
    rig.executor.run();
    let [failed, broken, rest @ ..] = calls.map(|call| call.try_take().unwrap().unwrap());
    assert_eq!(failed.unwrap_err().to_string(), "down");
    let mut body = Box::pin(broken.unwrap().into_body());
    assert_eq!(block_on(body.frame()).unwrap().unwrap().into_data().unwrap(), "par");
    assert_eq!((body.is_end_stream(), body.size_hint().exact()), (false, None));
    assert_eq!(block_on(body.frame()).unwrap().unwrap_err().to_string(), "cut");
    assert_eq!(rest.map(|answer| text(answer.unwrap())), ["whole"; 2]);
    assert_eq!(rig.mock.calls(), 3);
}

#[test]
fn a_request_that_cannot_wait_gets_a_503_that_invites_a_retry() {
    let rig = Rig::answering(public().max_wait(ms(50)).max_waiters(1), &[]);
    let [own, refused @ ..] = rig.together([get("/"), get("/"), get("/")]);
    assert_eq!(own.status(), 200);
    let codes = refused.map(|answer| {
        assert_eq!((answer.status().as_u16(), header(&answer, "retry-after")), (503, Some("1")));
        problem(answer)["code"].take()
    });
    assert_eq!(codes, ["wait_timed_out", "too_many_waiters"]);

    let rig = Rig::answering(public().max_waiters(0).refusal(|r| Response::new(r.code())), &[]);
    assert_eq!(rig.together([get("/"), get("/")]).map(text), ["0", "too_many_waiters"]);
}

#[test]
fn a_layer_on_both_a_router_and_its_route_does_not_wait_for_itself() {
    let rig = Rig::answering(public(), &[]);
    let other = public().clock(rig.executor.clock()).build();
    let service = rig.layer.layer(other.layer(rig.layer.layer(rig.mock.clone())));
    let calls = [(); 2].map(|()| rig.executor.spawn(service.clone().oneshot(empty(get("/")))));
    rig.executor.advance(ms(50));
    assert_eq!((rig.layer.waiter_count(), other.flight_count()), (1, 1));
    rig.executor.run();
    assert_eq!(calls.map(|call| text(call.try_take().unwrap().unwrap().unwrap())), ["0"; 2]);
    assert_eq!(rig.executor.elapsed(), ms(100));
}

#[test]
fn a_field_that_describes_the_response_is_never_taken_for_an_echo() {
    for (name, value) in [
        ("content-type", "application/json"),
        ("content-language", "de"),
        ("cache-control", "max-age=0"),
    ] {
        let builder = public().ignore_header(HeaderName::from_static(name));
        let rig = Rig::answering(builder, &[(name, value)]);
        let [_, copy] = rig.together([get("/").header(name, value), get("/")]);
        assert_eq!((header(&copy, name), rig.mock.calls()), (Some(value), 1));
    }
}

#[test]
fn a_refused_head_has_no_body() {
    let rig = Rig::answering(public().max_wait(ms(50)).max_waiters(1), &[]);
    let [_, refused @ ..] = rig.together([(); 3].map(|()| get("/").method("HEAD")));
    for answer in refused {
        assert!(answer.status() == 503 && answer.body().is_end_stream());
    }
}
