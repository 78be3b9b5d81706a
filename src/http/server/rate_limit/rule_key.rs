use std::sync::Arc;

use http::HeaderName;
use http::request::Parts;

use crate::http::server::scope::split_scheme;
use crate::http::server::{ClientIp, Refusal};
use crate::key::ToKey;
use crate::rate_limit::{Checks, Limiter, Quota};
use crate::util::opaque_debug;

/// What names a request's bucket under one rule. Pass any of these where one is asked for:
///
/// | Value | Key | A request without it |
/// |---|---|---|
/// | [`ClientIp`] | the client's address | gets a 500 that names the fix |
/// | [`HeaderName`] | the header's first line | is not limited by this rule |
/// | `\|request: &Parts\| -> Option<impl ToKey>` | what it returns | is not limited by this rule |
///
/// A client can make up header values, so pair a rule on a header with one on the address.
#[derive(Clone)]
pub struct RuleKey(Source);

#[derive(Clone)]
enum Source {
    ClientIp(ClientIp),
    Header(HeaderName),
    Function(Arc<Ask>),
}

type Ask = dyn Fn(&Parts, Quota, Asking<'_>) + Send + Sync;

impl From<ClientIp> for RuleKey {
    fn from(client_ip: ClientIp) -> Self {
        Self(Source::ClientIp(client_ip))
    }
}

impl From<HeaderName> for RuleKey {
    fn from(name: HeaderName) -> Self {
        Self(Source::Header(name))
    }
}

impl<F, K> From<F> for RuleKey
where
    F: Fn(&Parts) -> Option<K> + Send + Sync + 'static,
    K: ToKey,
{
    fn from(key: F) -> Self {
        Self(Source::Function(Arc::new(move |request, quota, asking| {
            if let Some(key) = key(request) {
                asking.ask(key, quota);
            }
        })))
    }
}

opaque_debug!(RuleKey);

/// One rule's view of one request: where it adds its check.
pub(super) struct Asking<'a> {
    pub(super) limiter: &'a Limiter,
    pub(super) checks: &'a mut Checks,
    pub(super) rule: usize,
    pub(super) cost: u64,
}

impl Asking<'_> {
    #[inline]
    pub(super) fn ask(self, key: impl ToKey, quota: Quota) {
        self.checks.push(self.limiter.check(self.rule, key, quota, self.cost));
    }
}

impl RuleKey {
    #[inline]
    pub(super) fn ask(
        &self,
        request: &Parts,
        quota: Quota,
        asking: Asking<'_>,
    ) -> Result<(), Refusal> {
        match &self.0 {
            Source::ClientIp(client_ip) => asking.ask(client_ip.group(request)?, quota),
            Source::Header(name) => {
                // Only the line that applications read, so a second one does not buy a new bucket.
                let value = request.headers.get(name).map(|value| value.as_bytes().trim_ascii());
                if let Some(value) = value.filter(|value| !value.is_empty()) {
                    asking.ask(split_scheme(name, value).1, quota);
                }
            }
            Source::Function(ask) => ask(request, quota, asking),
        }
        Ok(())
    }
}
