use std::io::{self, ErrorKind};
use std::sync::Arc;

use tower::{BoxError, Layer, ServiceBuilder, ServiceExt};
use tower_steady::error::{StoreError, StoreErrorKind};
use tower_steady::retry::{Decision, Retryable};
use tower_steady::testing::{MockService, Reply};
use tower_steady::timeout::TimeoutLayer;

use crate::support::Fault::{self, Busy, BusyFor, Declined};
use crate::support::{Bench, exact, ms};

#[test]
fn io_errors_that_can_pass_are_retryable() {
    use ErrorKind::*;
    for kind in [TimedOut, ConnectionRefused, ConnectionReset, BrokenPipe, UnexpectedEof, Interrupted] {
        assert_eq!(Decision::for_error(&io::Error::from(kind)), Decision::Retry, "{kind}");
    }
    for kind in [NotFound, PermissionDenied, InvalidData, InvalidInput, StorageFull, Other] {
        assert!(!io::Error::from(kind).is_retryable(), "{kind}");
    }
}

#[test]
fn a_shared_error_answers_as_the_error_does() {
    assert_eq!(Decision::for_error(&Arc::new(BusyFor(ms(5)))), Decision::RetryAfter(ms(5)));
    assert_eq!(Decision::for_error(&Arc::new(Declined)), Decision::Stop);
}

#[test]
fn a_closure_sees_the_whole_result() {
    let bench = Bench::new();
    let mock = MockService::script(bench.executor.clock(), [Reply::ok("pending"), Reply::err("gone"), Reply::ok("paid")]);
    let layer = bench.builder(exact()).retry_if(|result: &Result<&str, &str>| *result != Ok("paid"));
    assert_eq!(bench.executor.block_on(layer.build().layer(mock).oneshot(())), Ok("paid"));
}

#[test]
fn a_timeout_is_transient_and_the_error_beneath_it_still_decides() {
    let bench = Bench::new();
    let replies = [Reply::<(), _>::hang(), Reply::err(BusyFor(ms(5000))), Reply::err(Declined)];
    let mock = MockService::script(bench.executor.clock(), replies);
    let service = ServiceBuilder::new()
        .layer(bench.builder(exact().max_attempts(9)).retry_on::<Fault>().build())
        .layer(TimeoutLayer::builder(ms(1000)).clock(bench.executor.clock()).build())
        .service(mock.clone());
    let error = bench.executor.block_on(service.oneshot(())).unwrap_err();
    assert_eq!(error.downcast_ref(), Some(&Declined));
    assert_eq!(mock.call_times(), [0, 1100, 6100].map(ms));
}

#[test]
fn every_named_type_is_looked_for_and_others_are_final() {
    let bench = Bench::new();
    let errors: [BoxError; 3] = [Busy.into(), io::Error::from(ErrorKind::TimedOut).into(), "odd".into()];
    let mock = MockService::script(bench.executor.clock(), errors.map(Reply::<(), _>::err));
    let layer = bench.builder(exact().max_attempts(9)).retry_on::<Fault>().retry_on::<io::Error>();
    let error = bench.executor.block_on(layer.build().layer(mock).oneshot(())).unwrap_err();
    assert_eq!(error.to_string(), "odd");
}

#[test]
fn the_outermost_known_cause_decides() {
    let decide = |error: BoxError| Decision::for_boxed::<Fault>(&error);
    assert_eq!(decide(io::Error::other(Busy).into()), Decision::Retry);
    assert_eq!(decide(StoreError::new(StoreErrorKind::Unreadable, Busy).into()), Decision::Stop);
    assert_eq!(decide(StoreError::new(StoreErrorKind::Full, Declined).into()), Decision::Retry);
}
