//! The header fields that tell a client what is left of its quotas.

use std::cmp::Reverse;
use std::time::Duration;

use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::layer::Shared;
use crate::http::header::{
    RATELIMIT, RATELIMIT_POLICY, X_RATELIMIT_LIMIT, X_RATELIMIT_REMAINING, X_RATELIMIT_RESET,
    remove_rate_limit_fields,
};
use crate::http::server::Refusal;
use crate::http::server::refusal::whole_seconds;
use crate::rate_limit::{Check, Outcome, Quota};

/// The largest integer in a structured field.
const MAX_INTEGER: u64 = 999_999_999_999_999;

/// A style of header fields that tell a client what is left of its quotas.
///
/// Times are whole seconds from now, rounded up, until more of the quota comes. Stacked layers
/// write one set of fields for all their rules, and replace any that the handler wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RateLimitFields {
    /// Revision 10 of the IETF draft, with a member for each rule:
    /// `RateLimit-Policy: "ip";q=100;w=60` and `RateLimit: "ip";r=99;t=1`.
    Draft10,
    /// `X-RateLimit-Limit`, `X-RateLimit-Remaining` and `X-RateLimit-Reset`, for the tightest rule.
    XRateLimit,
}

/// Where a request stands under its rules. It travels out in the response's extensions, so that a
/// layer further out can merge its own with it.
#[derive(Clone)]
pub(super) struct Report {
    styles: Vec<RateLimitFields>,
    standings: Vec<Standing>,
}

#[derive(Clone)]
struct Standing {
    rule: String,
    quota: Quota,
    outcome: Outcome,
}

impl Report {
    /// `None` if the layer sends no fields, or knows nothing to put in them.
    #[inline]
    pub(super) fn new(shared: &Shared, checks: &[Check]) -> Option<Box<Self>> {
        let style = shared.policy.fields?;
        let standing = |check: &Check| {
            let (outcome, rule) = (check.outcome?, shared.limiter.rule_name(check.rule).to_owned());
            Some(Standing { rule, quota: check.quota(), outcome })
        };
        let standings: Vec<_> = checks.iter().filter_map(standing).collect();
        (!standings.is_empty()).then(|| Box::new(Self { styles: vec![style], standings }))
    }

    /// Adds the fields to the response of a request that this layer admitted.
    pub(super) fn write(mut self, response: &mut Parts) {
        let refusal = response.extensions.get::<Refusal>();
        let was_limited =
            refusal.map_or(response.status, Refusal::status) == StatusCode::TOO_MANY_REQUESTS;
        match response.extensions.remove::<Self>() {
            Some(inner) if !was_limited || inner.has_refused() => self.merge(inner),
            // A limit that we know nothing of refused. To speak of quota left would contradict it.
            _ if was_limited => return,
            _ => {}
        }
        self.write_fields(response);
    }

    pub(super) fn write_fields(self, response: &mut Parts) {
        remove_rate_limit_fields(&mut response.headers);
        for style in &self.styles {
            match style {
                RateLimitFields::Draft10 => self.write_draft_10(&mut response.headers),
                RateLimitFields::XRateLimit => self.write_tightest(&mut response.headers),
            }
        }
        response.extensions.insert(self);
    }

    fn has_refused(&self) -> bool {
        self.standings.iter().any(|standing| !standing.outcome.has_room())
    }

    fn merge(&mut self, inner: Self) {
        self.styles.retain(|style| !inner.styles.contains(style));
        self.styles.extend(inner.styles);
        for standing in inner.standings {
            match self.standings.iter_mut().find(|ours| ours.rule == standing.rule) {
                Some(ours) if standing.slack() < ours.slack() => *ours = standing,
                Some(_) => {}
                None => self.standings.push(standing),
            }
        }
    }

    fn write_draft_10(&self, headers: &mut HeaderMap) {
        let mut write_list = |name: HeaderName, parameters: fn(&Standing) -> [(char, u64); 2]| {
            let members = self.standings.iter().map(|standing| {
                let [(a, x), (b, y)] =
                    parameters(standing).map(|(key, n)| (key, n.min(MAX_INTEGER)));
                // For printable ASCII, which the builder demands, this is a structured field string.
                format!("{:?};{a}={x};{b}={y}", standing.rule)
            });
            let list = HeaderValue::try_from(members.collect::<Vec<_>>().join(", "));
            headers.extend(list.map(|list| (name, list)));
        };
        write_list(RATELIMIT_POLICY, |standing| {
            let (tokens, seconds) = window(standing.quota);
            [('q', tokens), ('w', seconds)]
        });
        write_list(RATELIMIT, |standing| {
            [('r', standing.outcome.remaining()), ('t', whole_seconds(standing.reset()))]
        });
    }

    fn write_tightest(&self, headers: &mut HeaderMap) {
        if let Some(tightest) = self.standings.iter().min_by_key(|standing| standing.slack()) {
            headers.insert(X_RATELIMIT_LIMIT, window(tightest.quota).0.into());
            headers.insert(X_RATELIMIT_REMAINING, tightest.outcome.remaining().into());
            headers.insert(X_RATELIMIT_RESET, whole_seconds(tightest.reset()).into());
        }
    }
}

impl Standing {
    fn reset(&self) -> Duration {
        self.outcome.retry_after().unwrap_or(self.outcome.more_in())
    }

    /// Least for the rule that holds the client back most.
    fn slack(&self) -> impl Ord + use<> {
        let has_room = self.outcome.has_room();
        (has_room, has_room.then_some(self.outcome.remaining()), Reverse(self.reset()))
    }
}

/// A quota as so many tokens in whole seconds: the shortest such window that holds both its period
/// and its burst, so that what remains is never above what is advertised.
fn window(quota: Quota) -> (u64, u64) {
    const SECOND: u128 = 1_000_000_000;
    let (tokens, period) = (u128::from(quota.tokens()), quota.period().as_nanos());
    let advertised = tokens.max(quota.burst().into());
    let seconds = advertised.saturating_mul(period).div_ceil(tokens * SECOND);
    let in_window = seconds.saturating_mul(tokens * SECOND) / period;
    (saturate(in_window.max(advertised)), saturate(seconds))
}

fn saturate(number: u128) -> u64 {
    u64::try_from(number).unwrap_or(u64::MAX)
}
