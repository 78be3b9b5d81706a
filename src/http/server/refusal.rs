use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Method, Response, StatusCode};
use http_body::Body as HttpBody;
use serde_json::json;

use super::RefusalKind;
use crate::http::Body;
use crate::http::header::X_SHOULD_RETRY;
use crate::util::opaque_debug;

/// Why a server layer answered in the handler's place.
///
/// By default it is sent as `application/problem+json`. Each builder's `refusal` setter replaces
/// that, and one function serves all three layers. The refusal is also in the response's
/// extensions, for middleware further out.
///
/// ```
/// use http::Response;
/// use tower_steady::http::server::{Refusal, Scope, SingleFlightLayer};
///
/// fn as_text(refusal: &Refusal) -> Response<String> {
///     let mut response = Response::new(format!("{}: {}", refusal.code(), refusal.detail()));
///     *response.status_mut() = refusal.status();
///     response
/// }
///
/// let layer = SingleFlightLayer::builder(Scope::public()).refusal(as_text).build();
/// ```
#[derive(Clone, Debug)]
pub struct Refusal {
    kind: RefusalKind,
    detail: Cow<'static, str>,
    retry_after: Option<Duration>,
    rules: Vec<String>,
}

impl Refusal {
    pub(super) fn new(kind: RefusalKind) -> Self {
        Self { kind, detail: kind.facts().detail.into(), retry_after: None, rules: Vec::new() }
    }

    /// The client reads `detail`, so keep keys and the store's errors out of it.
    pub(super) fn with_detail(self, detail: impl Into<Cow<'static, str>>) -> Self {
        Self { detail: detail.into(), ..self }
    }

    pub(super) fn with_retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    pub(super) fn with_rules(self, rules: Vec<String>) -> Self {
        Self { rules, ..self }
    }

    /// The reason.
    #[must_use]
    pub fn kind(&self) -> RefusalKind {
        self.kind
    }

    /// The status of the default response.
    #[must_use]
    pub fn status(&self) -> StatusCode {
        self.kind.facts().status
    }

    /// The reason as a fixed word for programs, such as `rate_limited`.
    #[must_use]
    pub fn code(&self) -> &'static str {
        self.kind.facts().code
    }

    /// The reason as a sentence for people. It holds no key or credential.
    #[must_use]
    pub fn detail(&self) -> &str {
        &self.detail
    }

    /// How long the client should wait before it sends the request again, if that is known.
    #[must_use]
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// The names of the rate limit rules that refused the request.
    pub fn rules(&self) -> impl Iterator<Item = &str> {
        self.rules.iter().map(String::as_str)
    }

    /// The default response, for a replacement that changes only some refusals or adds a header.
    #[must_use]
    pub fn to_problem(&self) -> Response<Bytes> {
        let status = self.status();
        let mut problem = json!({
            "type": "about:blank",
            "title": status.canonical_reason(),
            "status": status.as_u16(),
            "code": self.code(),
            "detail": self.detail,
        });
        if status == StatusCode::TOO_MANY_REQUESTS {
            problem["type"] =
                json!("https://iana.org/assignments/http-problem-types#quota-exceeded");
            problem["violated-policies"] = json!(self.rules);
        }
        let mut response = Response::new(Bytes::from(problem.to_string()));
        *response.status_mut() = status;
        let content_type = HeaderValue::from_static("application/problem+json");
        response.headers_mut().insert(CONTENT_TYPE, content_type);
        response
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)
    }
}

/// Rounded up, so that a client that obeys it does not come back too soon.
pub(super) fn whole_seconds(wait: Duration) -> u64 {
    wait.as_secs().saturating_add(u64::from(wait.subsec_nanos() > 0))
}

type Render = dyn Fn(&Refusal) -> Response<Bytes> + Send + Sync;

/// Turns refusals into responses, in the default way or the user's.
#[derive(Clone)]
pub(super) struct Refuser(Arc<Render>);

impl Default for Refuser {
    fn default() -> Self {
        Self::new(Refusal::to_problem)
    }
}

impl Refuser {
    pub(super) fn new<T: Into<Bytes>>(
        render: impl Fn(&Refusal) -> Response<T> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |refusal| render(refusal).map(Into::into)))
    }

    /// Runs user code, so call it with no lock held.
    pub(super) fn respond<B: HttpBody>(&self, refusal: Refusal) -> Response<Body<B>> {
        self.render(refusal).map(Body::from)
    }

    /// Like [`respond`](Self::respond), for a request that may be a `HEAD`. On HTTP/2 hyper would
    /// send its body, which clients take for a protocol error.
    pub(super) fn respond_to(&self, method: &Method, refusal: Refusal) -> Response<Bytes> {
        let mut response = self.render(refusal);
        if method == Method::HEAD {
            let length = std::mem::take(response.body_mut()).len();
            response.headers_mut().insert(CONTENT_LENGTH, length.into());
        }
        response
    }

    fn render(&self, refusal: Refusal) -> Response<Bytes> {
        let mut response = (self.0)(&refusal);
        let headers = response.headers_mut();
        if let Some(wait) = refusal.retry_after {
            headers.entry(RETRY_AFTER).or_insert(whole_seconds(wait).max(1).into());
        }
        if refusal.kind.facts().is_final {
            headers.entry(X_SHOULD_RETRY).or_insert(HeaderValue::from_static("false"));
        }
        response.extensions_mut().insert(refusal);
        response
    }
}

opaque_debug!(Refuser);

/// The `refusal` setter, given the path of a builder's [`Refuser`] field.
macro_rules! refusal_setter {
    ($($field:ident).+) => {
        /// Replaces the `application/problem+json` response to a
        /// [`Refusal`](crate::http::server::Refusal).
        ///
        /// The layer still adds `Retry-After` and `X-Should-Retry` where they apply, unless the
        /// replacement has them.
        pub fn refusal<T: Into<::bytes::Bytes>>(
            mut self,
            respond: impl Fn(&$crate::http::server::Refusal) -> ::http::Response<T>
            + Send
            + Sync
            + 'static,
        ) -> Self {
            self.$($field).+ = $crate::http::server::Refuser::new(respond);
            self
        }
    };
}

pub(super) use refusal_setter;
