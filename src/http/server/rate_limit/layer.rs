use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use http::request::Parts;
use tower::Layer;

use super::rule_key::Asking;
use super::shortcut::Shortcut;
use super::{RateLimit, RateLimitFields, RuleKey};
use crate::error::ConfigError;
use crate::event::RateLimitEvent;
use crate::http::server::{Refusal, Refuser, refusal_setter};
use crate::key::ToKey;
use crate::rate_limit::{Checks, Limiter, LimiterSettings, Outcomes, Quota, limiter_setters};

type OfRequest<T> = Arc<dyn Fn(&Parts) -> T + Send + Sync>;
type Ask = Arc<dyn Fn(&Parts, Asking<'_>) -> Result<(), Refusal> + Send + Sync>;

/// What a layer asks of each request, and how it answers.
#[derive(Clone, Default)]
pub(super) struct Policy {
    /// In the limiter's order, each with its own cost if it has one.
    rules: Vec<(Ask, Option<OfRequest<u64>>)>,
    cost: Option<OfRequest<u64>>,
    exemptions: Vec<OfRequest<bool>>,
    pub(super) fields: Option<RateLimitFields>,
    pub(super) refuser: Refuser,
    pub(super) report_only: bool,
    pub(super) shortcut: Option<Shortcut>,
}

pub(super) struct Shared {
    pub(super) limiter: Arc<Limiter>,
    pub(super) policy: Policy,
}

impl Shared {
    #[inline]
    pub(super) fn add_checks(&self, request: &Parts, checks: &mut Checks) -> Result<(), Refusal> {
        let Self { limiter, policy } = self;
        if policy.exemptions.iter().any(|is_exempt| is_exempt(request)) {
            return Ok(());
        }
        let cost = policy.cost.as_ref().map_or(1, |cost| cost(request));
        for (rule, (ask, own_cost)) in policy.rules.iter().enumerate() {
            let cost = own_cost.as_ref().map_or(cost, |cost| cost(request));
            if let Err(refusal) = ask(request, Asking { limiter, checks, rule, cost }) {
                limiter.hooks().emit(|| RateLimitEvent::ClientIpUnknown {});
                if !policy.report_only {
                    return Err(refusal);
                }
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.limiter.fmt(f)
    }
}

/// Refuses HTTP and gRPC requests that exceed a quota.
///
/// The refusal is a 429 with `Retry-After`, rounded up. A gRPC request gets `RESOURCE_EXHAUSTED`
/// with `grpc-retry-pushback-ms`. A request that is admitted has spent its tokens, even if its
/// client then disconnects; one that leaves while it waits has spent none.
///
/// ```
/// use axum::{Router, routing::get};
/// use tower_steady::http::server::{ClientIp, RateLimitFields, RateLimitLayer};
/// use tower_steady::rate_limit::Quota;
///
/// // Put in the request's extensions by an authentication layer further out.
/// #[derive(Clone)]
/// struct Customer {
///     id: u64,
///     quota: Quota,
/// }
///
/// let limits = RateLimitLayer::builder()
///     .rule("ip", ClientIp::behind("10.0.0.0/8".parse()?), Quota::per_minute(600))
///     .rule_with("plan", |request| request.extensions.get::<Customer>().map(|c| (c.id, c.quota)))
///     .exempt(|request| request.uri.path() == "/health")
///     .fields(RateLimitFields::Draft10)
///     .build();
/// let app: Router = Router::new().route("/", get(|| async { "hello" })).layer(limits);
/// # Ok::<(), tower_steady::error::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
pub struct RateLimitLayer {
    shared: Arc<Shared>,
}

impl RateLimitLayer {
    /// One [rule](RateLimitBuilder::rule), named `default`, that gives each key `quota`.
    #[must_use]
    pub fn new(key: impl RuleKey, quota: Quota) -> Self {
        Self::builder().rule("default", key, quota).build()
    }

    /// A layer with no rules yet.
    pub fn builder() -> RateLimitBuilder {
        RateLimitBuilder {
            settings: LimiterSettings::new(),
            policy: Policy::default(),
            rule_costs: Vec::new(),
            unfit_name: None,
        }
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

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit::new(inner, self.shared.clone())
    }
}

/// The rules and settings of a [`RateLimitLayer`].
#[derive(Clone)]
#[must_use = "call `build` to get the layer"]
pub struct RateLimitBuilder {
    settings: LimiterSettings,
    policy: Policy,
    rule_costs: Vec<(Cow<'static, str>, OfRequest<u64>)>,
    /// A rule's name that a header field cannot carry.
    unfit_name: Option<Cow<'static, str>>,
}

impl RateLimitBuilder {
    /// Adds a rule that gives each [key](RuleKey) `quota`. A request must fit all its rules, and
    /// one that is refused spends from none. Clients see `name`.
    pub fn rule(
        mut self,
        name: impl Into<Cow<'static, str>>,
        key: impl RuleKey,
        quota: Quota,
    ) -> Self {
        self.policy.shortcut = key.as_client_ip().and_then(|key| Shortcut::new(key, quota));
        self.add_rule(name.into(), Arc::new(move |request, asking| key.ask(request, quota, asking)))
    }

    /// Adds a rule whose quota depends on the request, such as on a customer's plan. `None` leaves
    /// the request to the other rules.
    ///
    /// When a key's quota changes, its tokens in use carry over, capped at the new burst.
    pub fn rule_with<K: ToKey>(
        self,
        name: impl Into<Cow<'static, str>>,
        key_and_quota: impl Fn(&Parts) -> Option<(K, Quota)> + Send + Sync + 'static,
    ) -> Self {
        let ask = move |request: &Parts, asking: Asking<'_>| {
            if let Some((key, quota)) = key_and_quota(request) {
                asking.ask(key, quota);
            }
            Ok(())
        };
        self.add_rule(name.into(), Arc::new(ask))
    }

    fn add_rule(mut self, name: Cow<'static, str>, ask: Ask) -> Self {
        if sfv::StringRef::from_str(&name).is_err() {
            self.unfit_name = Some(name.clone());
        }
        self.settings.add_rule(name);
        self.policy.rules.push((ask, None));
        self
    }

    /// How many tokens a request takes under each rule. The default is 1.
    pub fn cost(mut self, cost: impl Fn(&Parts) -> u64 + Send + Sync + 'static) -> Self {
        self.policy.cost = Some(Arc::new(cost));
        self
    }

    /// A [`cost`](Self::cost) for the rule `name` alone.
    pub fn rule_cost(
        mut self,
        name: impl Into<Cow<'static, str>>,
        cost: impl Fn(&Parts) -> u64 + Send + Sync + 'static,
    ) -> Self {
        self.rule_costs.push((name.into(), Arc::new(cost)));
        self
    }

    /// Lets requests for which `is_exempt` holds skip every rule. Each call adds an exemption.
    pub fn exempt(mut self, is_exempt: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.policy.exemptions.push(Arc::new(is_exempt));
        self
    }

    /// Reports what would be refused as an [event](crate::event), and lets it through. Use it to
    /// try a limit on real traffic: nothing waits, and no [`fields`](Self::fields) are sent.
    ///
    /// A request with no client address goes through too, with an event of its own.
    pub fn report_only(mut self, report_only: bool) -> Self {
        self.policy.report_only = report_only;
        self
    }

    /// Tells clients what is left of their quotas, on every response. The default is not to.
    pub fn fields(mut self, style: RateLimitFields) -> Self {
        self.policy.fields = Some(style);
        self
    }

    limiter_setters!(settings);
    refusal_setter!(policy.refuser);

    /// Makes the layer.
    ///
    /// # Panics
    ///
    /// Where [`try_build`](Self::try_build) fails.
    #[must_use]
    #[track_caller]
    pub fn build(self) -> RateLimitLayer {
        match self.try_build() {
            Ok(layer) => layer,
            Err(error) => panic!("{error}"),
        }
    }

    /// Makes the layer, for settings that come from configuration.
    ///
    /// # Errors
    ///
    /// If a rule's name is not printable ASCII, two rules have one name,
    /// [`rule_cost`](Self::rule_cost) names no rule, or [`max_wait`](Self::max_wait) is set with a
    /// store or several rules.
    pub fn try_build(self) -> Result<RateLimitLayer, ConfigError> {
        let Self { mut settings, mut policy, rule_costs, unfit_name } = self;
        if let Some(name) = unfit_name {
            let problem =
                format!("the name {name:?} goes in headers, so it must be printable ASCII");
            return Err(ConfigError::new("rule", problem));
        }
        for (name, cost) in rule_costs {
            policy.rules[settings.find_rule("rule_cost", &name)?].1 = Some(cost);
        }
        settings.report_only = policy.report_only;
        settings.outcomes = match policy.fields {
            _ if policy.report_only => Outcomes::None,
            Some(_) => Outcomes::All,
            None => Outcomes::Tight,
        };
        let limiter = Limiter::new(settings)?;
        let is_plain = limiter.has_lone_rule()
            && policy.cost.is_none()
            && policy.rules[0].1.is_none()
            && policy.exemptions.is_empty()
            && policy.fields.is_none();
        policy.shortcut = policy.shortcut.filter(|_| is_plain);
        Ok(RateLimitLayer { shared: Arc::new(Shared { limiter, policy }) })
    }
}

impl fmt::Debug for RateLimitBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RateLimitBuilder").field(&self.settings).finish()
    }
}
