use std::io;
use std::sync::mpsc;

use http::Request;
use tower::{Layer, ServiceExt};
use tower_steady::http::client::{RetryBuilder, RetryLayer};
use tower_steady::retry::StopReason::*;
use tower_steady::retry::{Jitter, RetryPolicy};
use tower_steady::testing::{MiniExecutor, MockService, Reply};

use crate::support::{Fields, answered, attempts, ms, request, response, retry};

const GRPC: (&str, &str) = ("content-type", "application/grpc");
const UNAVAILABLE: (&str, &str) = ("grpc-status", "14");
const PUSHBACK: &str = "grpc-retry-pushback-ms";

fn safe() -> RetryBuilder {
    retry().safe_grpc_method("pay.Bank/Charge")
}

#[test]
fn only_methods_that_the_user_named_are_repeated() {
    let ending =
        |builder| answered(builder, request("POST", &[GRPC]), response(200, &[UNAVAILABLE])).1;
    assert_eq!(ending(retry()), UnsafeToRepeat);
    assert_eq!(ending(retry().safe_grpc_method("pay.Bank/Char")), UnsafeToRepeat);
    assert_eq!(ending(safe()), MaxAttempts);
    assert_eq!(
        ending(retry().safe_grpc_method("/pay.Bank/Charge").safe_grpc_method("a/b")),
        MaxAttempts
    );
}

#[test]
fn unavailable_is_retried_and_resource_exhausted_only_with_a_pushback() {
    let ending =
        |fields: Fields| answered(safe(), request("POST", &[GRPC]), response(200, fields)).1;
    for code in 0..=16 {
        let expected =
            [(0, Succeeded), (14, MaxAttempts)].into_iter().find(|(known, _)| *known == code);
        assert_eq!(
            ending(&[("grpc-status", &code.to_string())]),
            expected.map_or(NotRetryable, |pair| pair.1)
        );
    }
    assert_eq!(ending(&[("grpc-status", "8"), (PUSHBACK, "5")]), MaxAttempts);
    assert_eq!(ending(&[("grpc-status", "3"), (PUSHBACK, "5")]), NotRetryable);
    for stop in ["-1", "soon", "", "1.5", "2147483648"] {
        assert_eq!(ending(&[UNAVAILABLE, (PUSHBACK, stop)]), NotRetryable, "{stop}");
    }
}

#[test]
fn a_pushback_is_waited_exactly_and_restarts_the_backoff() {
    let builder = RetryLayer::builder(RetryPolicy::new()).safe_if(|_| true);
    let pushed = || response(200, &[UNAVAILABLE, (PUSHBACK, "30")]);
    assert_eq!(answered(builder, request("POST", &[GRPC]), pushed()).0, [ms(30); 2]);

    let executor = MiniExecutor::new();
    let plain = || response(200, &[UNAVAILABLE]);
    let replies = [plain(), plain(), pushed(), plain(), response(200, &[])];
    let mock = MockService::script(executor.clock(), replies.map(Reply::<_, io::Error>::ok));
    let policy = RetryPolicy::new().max_attempts(5).jitter(Jitter::None);
    let layer = RetryLayer::builder(policy).safe_if(|_| true).clock(executor.clock()).build();
    executor.block_on(layer.layer(mock.clone()).oneshot(request("POST", &[GRPC]))).unwrap();
    assert_eq!(mock.call_times(), [0, 100, 300, 330, 430].map(ms));
}

#[test]
fn one_deadline_spans_all_attempts_and_retries_say_which_they_are() {
    let run = |timeout| {
        let executor = MiniExecutor::new();
        let (sent, seen) = mpsc::channel();
        let mock = MockService::from_fn(executor.clock(), move |request: Request<()>| {
            let text =
                |name| request.headers().get(name).map_or("-", |value| value.to_str().unwrap());
            sent.send(format!("{} {}", text("grpc-previous-rpc-attempts"), text("grpc-timeout")))
                .unwrap();
            Reply::<_, io::Error>::ok(response(200, &[UNAVAILABLE]))
        });
        let service = safe().clock(executor.clock()).build().layer(mock);
        let last =
            executor.block_on(service.oneshot(request("POST", &[GRPC, ("grpc-timeout", timeout)])));
        (seen.try_iter().collect::<Vec<_>>().join(", "), attempts(&last.unwrap()).1)
    };
    assert_eq!(run("250m"), ("- 250m, 1 150000u".into(), MaxElapsed));
    assert_eq!(run("1H"), ("- 1H, 1 3599900m, 2 3599700m".into(), MaxAttempts));
    for odd in ["", "m", "-1S", "4294967295H", "99999999999999999999n", "5 parsecs"] {
        assert_eq!(run(odd).1, MaxAttempts, "{odd}");
    }
}
