use std::io;
use std::time::Duration;

use http::{Request, Response};
use tower::{BoxError, Layer, ServiceExt};
use tower_steady::http::client::{Attempts, RetryBuilder, RetryLayer};
use tower_steady::retry::{Jitter, RetryPolicy, StopReason};
use tower_steady::testing::{MiniExecutor, MockService, Reply};

pub(crate) type Fields<'a> = &'a [(&'a str, &'a str)];

pub(crate) const KEY: Fields = &[("idempotency-key", "order-1")];

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Three attempts, 100 ms and then 200 ms apart.
pub(crate) fn retry() -> RetryBuilder {
    RetryLayer::builder(RetryPolicy::new().jitter(Jitter::None))
}

pub(crate) fn request(method: &str, fields: Fields) -> Request<()> {
    let start = Request::builder().method(method).uri("/pay.Bank/Charge");
    fields
        .iter()
        .fold(start, |request, (name, value)| request.header(*name, *value))
        .body(())
        .unwrap()
}

pub(crate) fn response(status: u16, fields: Fields) -> Response<()> {
    let start = Response::builder().status(status);
    fields
        .iter()
        .fold(start, |response, (name, value)| response.header(*name, value.as_bytes()))
        .body(())
        .unwrap()
}

pub(crate) fn attempts<B>(response: &Response<B>) -> (u32, StopReason) {
    let attempts = response.extensions().get::<Attempts>().unwrap();
    (attempts.count(), attempts.stop_reason())
}

/// Sends `request` to a server that always gives `reply`, and returns the waits between attempts.
pub(crate) fn exchange<E: Into<BoxError> + Send + 'static>(
    builder: RetryBuilder,
    request: Request<()>,
    reply: impl Fn() -> Reply<Response<()>, E> + Send + Sync + 'static,
) -> (Vec<Duration>, Result<Response<()>, BoxError>) {
    let executor = MiniExecutor::new();
    let mock = MockService::from_fn(executor.clock(), move |_| reply());
    let service = builder.clock(executor.clock()).build().layer(mock.clone());
    let result = executor.block_on(service.oneshot(request));
    (mock.call_times().windows(2).map(|pair| pair[1] - pair[0]).collect(), result)
}

pub(crate) fn answered(
    builder: RetryBuilder,
    request: Request<()>,
    response: Response<()>,
) -> (Vec<Duration>, StopReason) {
    let status = response.status();
    let (waits, result) =
        exchange::<io::Error>(builder, request, move || Reply::ok(response.clone()));
    let last = result.unwrap();
    let (count, reason) = attempts(&last);
    assert_eq!((last.status(), count as usize), (status, waits.len() + 1));
    (waits, reason)
}
