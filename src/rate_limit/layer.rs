use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use tower::Layer;

use super::limiter::{Admission, Checks, Limiter, LimiterSettings, limiter_setters};
use super::{Quota, RateLimit};
use crate::error::ConfigError;
use crate::key::ToKey;

/// Adds the rule's check, if it applies to the request.
type AddCheck<Request> = Arc<dyn Fn(&Request, &Limiter, u64, &mut Checks) + Send + Sync>;
type Cost<Request> = Arc<dyn Fn(&Request) -> u64 + Send + Sync>;

pub(super) struct Shared<Request> {
    limiter: Arc<Limiter>,
    /// Each with its own cost, if it has one.
    rules: Vec<(AddCheck<Request>, Option<Cost<Request>>)>,
    cost: Option<Cost<Request>>,
}

impl<Request> Shared<Request> {
    #[inline]
    pub(super) fn admit(&self, request: &Request) -> Admission {
        let cost = self.cost.as_ref().map_or(1, |cost| cost(request));
        let mut checks = Checks::default();
        for (add_check, own_cost) in &self.rules {
            let cost = own_cost.as_ref().map_or(cost, |cost| cost(request));
            add_check(request, &self.limiter, cost, &mut checks);
        }
        self.limiter.admit(&mut checks)
    }
}

impl<Request> fmt::Debug for Shared<Request> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.limiter.fmt(f)
    }
}

/// Refuses requests that exceed a quota. See the [module](super) for an example.
///
/// Its clones, and all the services that they make, share the same buckets.
pub struct RateLimitLayer<Request> {
    shared: Arc<Shared<Request>>,
}

impl<Request> RateLimitLayer<Request> {
    /// One [rule](RateLimitBuilder::rule), named `default`, that gives each key `quota`.
    #[must_use]
    pub fn new<K: ToKey>(
        key: impl Fn(&Request) -> Option<K> + Send + Sync + 'static,
        quota: Quota,
    ) -> Self {
        Self::builder().rule("default", key, quota).build()
    }

    /// A layer with no rules yet.
    pub fn builder() -> RateLimitBuilder<Request> {
        let settings = LimiterSettings::new();
        RateLimitBuilder { settings, rules: Vec::new(), cost: None, rule_costs: Vec::new() }
    }

    /// How many keys are held in memory, counting full ones that have not been removed yet.
    #[must_use]
    pub fn key_count(&self) -> usize {
        self.shared.limiter.key_count()
    }

    /// How many requests are waiting for tokens.
    #[must_use]
    pub fn waiter_count(&self) -> usize {
        self.shared.limiter.waiter_count()
    }

    /// Removes every key in memory that is full again, which use does bit by bit.
    pub fn sweep(&self) {
        self.shared.limiter.sweep();
    }
}

impl<S, Request> Layer<S> for RateLimitLayer<Request> {
    type Service = RateLimit<S, Request>;

    fn layer(&self, inner: S) -> Self::Service {
        RateLimit::new(inner, self.shared.clone())
    }
}

impl<Request> Clone for RateLimitLayer<Request> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone() }
    }
}

impl<Request> fmt::Debug for RateLimitLayer<Request> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RateLimitLayer").field(&self.shared).finish()
    }
}

/// The rules and settings of a [`RateLimitLayer`].
#[must_use = "call `build` to get the layer"]
pub struct RateLimitBuilder<Request> {
    settings: LimiterSettings,
    rules: Vec<AddCheck<Request>>,
    cost: Option<Cost<Request>>,
    rule_costs: Vec<(Cow<'static, str>, Cost<Request>)>,
}

impl<Request> RateLimitBuilder<Request> {
    /// Adds a rule that gives each key `quota`. A request must fit all its rules, and one that is
    /// refused spends from none.
    ///
    /// `key` returns `None` for a request that the rule does not limit, and `Some(())` to put all
    /// in one bucket. To key by borrowed text without copying it, return a
    /// [`Key::new`](crate::key::Key::new) of it.
    pub fn rule<K: ToKey>(
        self,
        name: impl Into<Cow<'static, str>>,
        key: impl Fn(&Request) -> Option<K> + Send + Sync + 'static,
        quota: Quota,
    ) -> Self {
        self.rule_with(name, move |request| Some((key(request)?, quota)))
    }

    /// Adds a rule whose quota depends on the request, such as on a customer's plan. When a key's
    /// quota changes, its tokens in use carry over, capped at the new burst.
    pub fn rule_with<K: ToKey>(
        mut self,
        name: impl Into<Cow<'static, str>>,
        key_and_quota: impl Fn(&Request) -> Option<(K, Quota)> + Send + Sync + 'static,
    ) -> Self {
        let rule = self.settings.add_rule(name.into());
        self.rules.push(Arc::new(move |request, limiter, cost, checks| {
            if let Some((key, quota)) = key_and_quota(request) {
                limiter.add_check(checks, rule, key, quota, cost);
            }
        }));
        self
    }

    /// How many tokens a request takes under each rule. The default is 1.
    pub fn cost(mut self, cost: impl Fn(&Request) -> u64 + Send + Sync + 'static) -> Self {
        self.cost = Some(Arc::new(cost));
        self
    }

    /// A [`cost`](Self::cost) for the rule `name` alone, such as one that counts bytes.
    pub fn rule_cost(
        mut self,
        name: impl Into<Cow<'static, str>>,
        cost: impl Fn(&Request) -> u64 + Send + Sync + 'static,
    ) -> Self {
        self.rule_costs.push((name.into(), Arc::new(cost)));
        self
    }

    limiter_setters!(settings);

    /// Makes the layer.
    ///
    /// # Panics
    ///
    /// Where [`try_build`](Self::try_build) fails.
    #[must_use]
    #[track_caller]
    pub fn build(self) -> RateLimitLayer<Request> {
        match self.try_build() {
            Ok(layer) => layer,
            Err(error) => panic!("{error}"),
        }
    }

    /// Makes the layer, for settings that come from configuration.
    ///
    /// # Errors
    ///
    /// If two rules have one name, [`rule_cost`](Self::rule_cost) names no rule, or
    /// [`max_wait`](Self::max_wait) is set with a store or several rules.
    pub fn try_build(self) -> Result<RateLimitLayer<Request>, ConfigError> {
        let mut rules: Vec<_> = self.rules.into_iter().map(|rule| (rule, None)).collect();
        for (name, cost) in self.rule_costs {
            rules[self.settings.find_rule("rule_cost", &name)?].1 = Some(cost);
        }
        let limiter = Limiter::new(self.settings)?;
        Ok(RateLimitLayer { shared: Arc::new(Shared { limiter, rules, cost: self.cost }) })
    }
}

impl<Request> Clone for RateLimitBuilder<Request> {
    fn clone(&self) -> Self {
        Self {
            settings: self.settings.clone(),
            rules: self.rules.clone(),
            cost: self.cost.clone(),
            rule_costs: self.rule_costs.clone(),
        }
    }
}

impl<Request> fmt::Debug for RateLimitBuilder<Request> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RateLimitBuilder").field(&self.settings).finish()
    }
}
