//! Which outcomes are worth another attempt, and which requests may have one.

use std::error::Error;
use std::sync::Arc;

use http::request::Parts;
use http::{HeaderMap, HeaderName, Response, StatusCode};
use tower::BoxError;

use super::failure::{Failure, classify};
use crate::error::{RateLimitError, causes};
use crate::http::client::grpc::{self, Pushback};
use crate::http::client::has_key;
use crate::http::client::server_delay::ServerDelay;
use crate::http::header::{IDEMPOTENCY_KEY, IDEMPOTENT_REPLAYED, X_SHOULD_RETRY, list_members};
use crate::retry::{Decision, Finding, StopReason, Wait, decide_own};
use crate::time::Clock;
use crate::util::opaque_debug;

const STRIPE_SHOULD_RETRY: HeaderName = HeaderName::from_static("stripe-should-retry");

/// A request extension that says the request has no effect that a repeat could double.
///
/// ```
/// use tower_steady::http::client::SafeToRepeat;
///
/// let search = http::Request::post("/search").extension(SafeToRepeat).body(());
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct SafeToRepeat;

/// How one attempt ended, as [`retry_if`](super::RetryBuilder::retry_if) sees it.
pub struct Outcome<'a> {
    request: &'a Parts,
    result: Result<(StatusCode, &'a HeaderMap), &'a BoxError>,
    is_retryable: bool,
}

impl<'a> Outcome<'a> {
    /// The request, without its body.
    #[must_use]
    pub fn request(&self) -> &'a Parts {
        self.request
    }

    /// The status, if there was a response.
    #[must_use]
    pub fn status(&self) -> Option<StatusCode> {
        self.result.ok().map(|(status, _)| status)
    }

    /// The headers, if there was a response.
    #[must_use]
    pub fn headers(&self) -> Option<&'a HeaderMap> {
        self.result.ok().map(|(_, headers)| headers)
    }

    /// The error, if there was no response.
    #[must_use]
    pub fn error(&self) -> Option<&'a (dyn Error + Send + Sync + 'static)> {
        self.result.err().map(|error| &**error)
    }

    /// What the built-in rule says, for a rule that extends it.
    #[must_use]
    pub fn is_retryable(&self) -> bool {
        self.is_retryable
    }
}

impl std::fmt::Debug for Outcome<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Outcome")
            .field("status", &self.status())
            .field("is_retryable", &self.is_retryable)
            .finish_non_exhaustive()
    }
}

type RetryIf = dyn Fn(&Outcome<'_>) -> Decision + Send + Sync;
type SafeIf = dyn Fn(&Parts) -> bool + Send + Sync;
type ClassifyError = dyn Fn(&(dyn Error + 'static)) -> Option<Failure> + Send + Sync;

#[derive(Clone)]
pub(super) struct Rule {
    pub(super) key_header: HeaderName,
    pub(super) retry_if: Option<Arc<RetryIf>>,
    pub(super) safe_if: Vec<Arc<SafeIf>>,
    pub(super) classify_error: Option<Arc<ClassifyError>>,
}

opaque_debug!(Rule);

impl Rule {
    pub(super) fn new() -> Self {
        Self {
            key_header: IDEMPOTENCY_KEY,
            retry_if: None,
            safe_if: Vec::new(),
            classify_error: None,
        }
    }

    pub(super) fn judge_response<B>(
        &self,
        request: &Parts,
        response: &Response<B>,
        clock: &Clock,
    ) -> Finding {
        let (status, headers) = (response.status(), response.headers());
        let grpc_status = grpc::status(headers);
        let succeeded = status.as_u16() < 400 && grpc_status.is_none_or(|code| code == grpc::OK);
        let stop = Finding::new(Decision::Stop, succeeded);
        let pushback = match grpc::pushback(headers) {
            Some(Pushback::Stop) => return stop,
            Some(Pushback::Wait(delay)) => Some(delay),
            None => None,
        };
        if flag(headers, &IDEMPOTENT_REPLAYED, true) == Some(true) {
            return stop;
        }

        let by_status = || match (grpc_status, status.as_u16()) {
            // Without a pushback it may be a limit that no wait lifts, such as a message's size.
            (Some(grpc::RESOURCE_EXHAUSTED), _) => pushback.is_some(),
            (Some(code), _) => code == grpc::UNAVAILABLE,
            (None, 409) => has_key(&request.headers, &self.key_header),
            (None, code) => matches!(code, 408 | 429 | 500 | 502 | 503 | 504),
        };
        let is_retryable = !succeeded
            && flag(headers, &X_SHOULD_RETRY, false)
                .or_else(|| flag(headers, &STRIPE_SHOULD_RETRY, false))
                .unwrap_or_else(by_status);

        let least =
            match self.decide(&Outcome { request, result: Ok((status, headers)), is_retryable }) {
                Decision::Stop => return stop,
                Decision::Retry => None,
                Decision::RetryAfter(delay) => Some(delay),
            };
        if !self.is_safe(request) {
            return Finding::Stop(StopReason::UnsafeToRepeat);
        }
        Finding::Retry(match pushback {
            Some(delay) => Wait::Exactly(delay.max(least.unwrap_or_default())),
            None => Wait::at_least(least.max(ServerDelay::new(headers, clock).after_refusal())),
        })
    }

    pub(super) fn judge_error(&self, request: &Parts, error: &BoxError) -> Finding {
        let failure = self.classify_error.as_ref().and_then(|classify| classify(&**error));
        let failure = failure.unwrap_or_else(|| match classify(&**error) {
            // A limiter of ours inside this layer refused it.
            Failure::Transient if error.is::<RateLimitError>() => Failure::NeverSent,
            failure => failure,
        });
        let is_retryable = failure != Failure::Permanent;
        let decision = self.decide(&Outcome { request, result: Err(error), is_retryable });
        if decision == Decision::Stop {
            return Finding::Stop(StopReason::NotRetryable);
        }
        if failure != Failure::NeverSent && !self.is_safe(request) {
            return Finding::Stop(StopReason::UnsafeToRepeat);
        }
        let named = causes(&**error).find_map(decide_own).and_then(Decision::delay);
        Finding::Retry(Wait::at_least(decision.delay().max(named)))
    }

    fn decide(&self, outcome: &Outcome<'_>) -> Decision {
        self.retry_if.as_ref().map_or(outcome.is_retryable.into(), |rule| rule(outcome))
    }

    fn is_safe(&self, request: &Parts) -> bool {
        request.method.is_idempotent()
            || has_key(&request.headers, &self.key_header)
            || request.extensions.get::<SafeToRepeat>().is_some()
            || self.safe_if.iter().any(|is_safe| is_safe(request))
    }
}

/// Where the field repeats and disagrees, the answer is the one that sends nothing: `cautious`.
fn flag(headers: &HeaderMap, name: &HeaderName, cautious: bool) -> Option<bool> {
    let values = list_members(headers, name).filter_map(|member| {
        str::from_utf8(member).ok()?.trim_matches('"').to_ascii_lowercase().parse().ok()
    });
    values.max_by_key(|value| *value == cautious)
}
