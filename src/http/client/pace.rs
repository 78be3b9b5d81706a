use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::header::AGE;
use http::{HeaderMap, Response, StatusCode};
use pin_project_lite::pin_project;
use tower::{Layer, Service};

use super::grpc::{self, Pushback};
use super::server_delay::ServerDelay;
use crate::rate_limit::{self, Bucket, Quota};
use crate::time::Clock;
use crate::util::{Hooks, hook_setters, opaque_debug};

const DEFAULT_PAUSE: Duration = Duration::from_millis(100);
const DEFAULT_MAX_PAUSE: Duration = Duration::from_secs(60);

/// Holds requests to a quota, as [`rate_limit::PaceLayer`] does, and listens to the server.
///
/// After a 429 or a gRPC `RESOURCE_EXHAUSTED` that names a delay, or any response whose rate limit
/// fields show an exhausted quota, no clone becomes ready until the time named. They then resume
/// one at a time at the quota's rate, with no burst. A 429 that names no time causes a
/// [short pause](PaceBuilder::default_pause).
///
/// Use one layer for each server or account that has its own limit, inside retry.
#[derive(Clone, Debug)]
pub struct PaceLayer {
    listener: Listener,
}

impl PaceLayer {
    /// Lets requests through at `quota`.
    #[must_use]
    pub fn new(quota: Quota) -> Self {
        Self::builder(quota).build()
    }

    /// Like [`new`](Self::new), with more settings.
    pub fn builder(quota: Quota) -> PaceBuilder {
        let hooks = Hooks::new("pace");
        PaceBuilder { quota, default_pause: DEFAULT_PAUSE, max_pause: DEFAULT_MAX_PAUSE, hooks }
    }

    /// How many services are waiting for a token.
    #[must_use]
    pub fn waiter_count(&self) -> usize {
        self.listener.bucket.waiter_count()
    }
}

impl<S> Layer<S> for PaceLayer {
    type Service = Pace<S>;

    fn layer(&self, inner: S) -> Pace<S> {
        let paced = rate_limit::Pace::new(inner, self.listener.bucket.clone());
        Pace { paced, listener: self.listener.clone() }
    }
}

/// The settings of a [`PaceLayer`].
#[derive(Clone, Debug)]
#[must_use = "call `build` to get the layer"]
pub struct PaceBuilder {
    quota: Quota,
    default_pause: Duration,
    max_pause: Duration,
    hooks: Hooks,
}

impl PaceBuilder {
    /// The pause after a 429 that names no time (default 100 ms). Like any pause it also ends the
    /// burst. Zero ignores such a response.
    pub fn default_pause(mut self, pause: Duration) -> Self {
        self.default_pause = pause;
        self
    }

    /// The longest pause that one response can cause (default 60 s). A longer one is cut to this,
    /// so that a wrong header cannot stop the client for a day.
    pub fn max_pause(mut self, max: Duration) -> Self {
        self.max_pause = max;
        self
    }

    hook_setters!(hooks);

    /// Makes the layer.
    #[must_use]
    pub fn build(self) -> PaceLayer {
        let Self { quota, default_pause, max_pause, hooks } = self;
        let bucket = Bucket::from_hooks(quota, hooks);
        PaceLayer { listener: Listener { bucket, default_pause, max_pause } }
    }
}

#[derive(Clone, Debug)]
struct Listener {
    bucket: Bucket,
    default_pause: Duration,
    max_pause: Duration,
}

impl Listener {
    fn hear(&self, status: StatusCode, headers: &HeaderMap) {
        let clock = &self.bucket.hooks().clock;
        let unnamed = (status == StatusCode::TOO_MANY_REQUESTS).then_some(self.default_pause);
        if let Some(pause) = pause_asked(status, headers, clock).or(unnamed) {
            self.bucket.pause_until(clock.now() + pause.min(self.max_pause));
        }
    }
}

fn pause_asked(status: StatusCode, headers: &HeaderMap, clock: &Clock) -> Option<Duration> {
    if grpc::status(headers) == Some(grpc::RESOURCE_EXHAUSTED)
        && let Some(Pushback::Wait(delay)) = grpc::pushback(headers)
    {
        return Some(delay);
    }
    let delay = ServerDelay::new(headers, clock);
    if status == StatusCode::TOO_MANY_REQUESTS {
        return delay.after_refusal();
    }
    // The quota in a response from a cache is someone else's, and old.
    let is_cached = headers.get(AGE).is_some_and(|age| age != "0");
    delay.until_quota_returns().filter(|_| !is_cached)
}

/// The service that [`PaceLayer`] makes. A clone shares its quota.
#[derive(Clone, Debug)]
pub struct Pace<S> {
    paced: rate_limit::Pace<S>,
    listener: Listener,
}

impl<S> Pace<S> {
    /// A reference to the inner service.
    pub fn get_ref(&self) -> &S {
        self.paced.get_ref()
    }

    /// A mutable reference to the inner service.
    pub fn get_mut(&mut self) -> &mut S {
        self.paced.get_mut()
    }

    /// Unwraps the inner service.
    pub fn into_inner(self) -> S {
        self.paced.into_inner()
    }
}

impl<S, Request, B> Service<Request> for Pace<S>
where
    S: Service<Request, Response = Response<B>>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = PaceFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.paced.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        PaceFuture { call: self.paced.call(request), listener: self.listener.clone() }
    }
}

pin_project! {
    /// The future of [`Pace`].
    #[must_use = "futures do nothing unless polled"]
    pub struct PaceFuture<F> {
        #[pin]
        call: F,
        listener: Listener,
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for PaceFuture<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let response = ready!(this.call.poll(cx))?;
        this.listener.hear(response.status(), response.headers());
        Poll::Ready(Ok(response))
    }
}

opaque_debug!(PaceFuture<F>);
