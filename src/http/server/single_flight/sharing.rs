//! Whether a response may go to a request other than its own, and what of it does.

use std::sync::Arc;

use http::header::{CACHE_CONTROL, CONTENT_TYPE, SET_COOKIE, VARY};
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use http_body::Body as HttpBody;

use crate::event::NotSharedReason;
use crate::http::header::{list_members, repeatable_lines};
use crate::http::server::Refusal;
use crate::http::{Body, Buffered};

/// What a flight gives its waiters: a response, or why each must get its own.
pub(super) type Sharing = Result<Arc<SharedResponse>, NotSharedReason>;

/// What in a response's head rules out sharing it with anybody.
pub(super) fn obstacle(response: &Parts) -> Option<NotSharedReason> {
    let headers = &response.headers;
    let has_directive = |name: &HeaderName, delimiter: u8, words: &[&str]| {
        list_members(headers, name)
            .filter_map(|member| member.split(|&byte| byte == delimiter).next())
            .any(|found| {
                words.iter().any(|w| found.trim_ascii().eq_ignore_ascii_case(w.as_bytes()))
            })
    };
    if headers.contains_key(SET_COOKIE) {
        Some(NotSharedReason::SetsCookie)
    } else if has_directive(&CACHE_CONTROL, b'=', &["private", "no-store", "no-cache"])
        || response.extensions.get::<Refusal>().is_some()
    {
        Some(NotSharedReason::Private)
    } else if list_members(headers, &VARY).any(|name| name == b"*") {
        Some(NotSharedReason::Varies)
    } else if response.status.is_informational()
        || has_directive(&CONTENT_TYPE, b';', &["text/event-stream"])
    {
        Some(NotSharedReason::Streaming)
    } else {
        None
    }
}

pub(super) struct SharedResponse {
    status: StatusCode,
    headers: HeaderMap,
    body: Buffered,
    /// The ignored fields that the response varies on, with the lines that its own request had.
    made_for: Vec<(HeaderName, Vec<HeaderValue>)>,
}

impl SharedResponse {
    /// `asked_with` holds those of the `ignored` fields that the response's own request had.
    pub(super) fn new(
        status: StatusCode,
        headers: &HeaderMap,
        body: Buffered,
        asked_with: &HeaderMap,
        ignored: &[HeaderName],
    ) -> Self {
        let varies_on = |name: &&HeaderName| {
            list_members(headers, &VARY).any(|listed| listed.eq_ignore_ascii_case(name.as_ref()))
        };
        let lines = |name| asked_with.get_all(name).iter().cloned().collect();
        let made_for = ignored.iter().filter(varies_on).map(|name| (name.clone(), lines(name)));
        let made_for: Vec<_> = made_for.collect();

        let mut headers: HeaderMap =
            repeatable_lines(headers).map(|(name, value)| (name.clone(), value.clone())).collect();
        for (name, value) in asked_with.iter().filter(|(name, _)| !describes_message(name)) {
            // An echo of one caller's request id is not for the others.
            if headers.get(name) == Some(value) && made_for.iter().all(|(same, _)| same != name) {
                headers.remove(name);
            }
        }
        Self { status, headers, body, made_for }
    }

    pub(super) fn copy_for<B: HttpBody>(
        &self,
        request: &HeaderMap,
    ) -> Result<Response<Body<B>>, NotSharedReason> {
        if !self.made_for.iter().all(|(name, lines)| request.get_all(name).iter().eq(lines)) {
            return Err(NotSharedReason::Varies);
        }
        let mut response = Response::new(Body::buffered(self.body.clone()));
        *response.status_mut() = self.status;
        *response.headers_mut() = self.headers.clone();
        Ok(response)
    }
}

/// Whether a request and its response can have the same value in this field by coincidence.
fn describes_message(name: &HeaderName) -> bool {
    name == CACHE_CONTROL || name.as_str().starts_with("content-")
}
