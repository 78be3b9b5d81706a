use http::response::Parts;

use crate::idempotency::Verdict;

/// Rules for [`http::server::IdempotencyBuilder::verdict`](super::IdempotencyBuilder::verdict).
impl Verdict {
    /// The default rule for HTTP responses.
    ///
    /// | Status | Verdict |
    /// |---|---|
    /// | 408, 504 | `Unknown` |
    /// | other 5xx, 401, 403, 409, 425, 429 | `Release` |
    /// | the rest | `Keep` |
    #[must_use]
    pub fn of_response(response: &Parts) -> Self {
        match response.status.as_u16() {
            408 | 504 => Self::Unknown,
            401 | 403 | 409 | 425 | 429 | 500..=599 => Self::Release,
            _ => Self::Keep,
        }
    }

    /// The rule of Stripe's v1 API: keep every response, 500s included, except 401, 409 and 429,
    /// which come before the work. Stripe also forgets a request that fails validation; a handler
    /// does that by putting `Verdict::Release` in its response's extensions.
    #[must_use]
    pub fn stripe_rule(response: &Parts) -> Self {
        match response.status.as_u16() {
            401 | 409 | 429 => Self::Release,
            _ => Self::Keep,
        }
    }

    /// The rule of the IETF draft: keep every response, whether it succeeded or failed.
    #[must_use]
    pub fn draft_rule(_response: &Parts) -> Self {
        Self::Keep
    }
}
