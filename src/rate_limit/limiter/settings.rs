use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Outcomes;
use crate::error::ConfigError;
use crate::rate_limit::queue::DEFAULT_MAX_WAITERS;
use crate::rate_limit::table::TableLimits;
use crate::rate_limit::{Fallback, LimitStore};
use crate::util::Hooks;

#[derive(Clone)]
pub(crate) struct LimiterSettings {
    pub(crate) hooks: Hooks,
    pub(crate) table: TableLimits,
    pub(crate) store: Option<Arc<dyn LimitStore>>,
    pub(crate) store_timeout: Duration,
    pub(crate) fallback: Fallback,
    pub(crate) max_wait: Duration,
    pub(crate) max_waiters: usize,
    /// Refusals are reported and not enforced.
    pub(crate) report_only: bool,
    pub(crate) outcomes: Outcomes,
    pub(super) rules: Vec<Cow<'static, str>>,
}

impl LimiterSettings {
    pub(crate) fn new() -> Self {
        Self {
            hooks: Hooks::new("rate_limit"),
            table: TableLimits::default(),
            store: None,
            store_timeout: Duration::from_millis(100),
            fallback: Fallback::default(),
            max_wait: Duration::ZERO,
            max_waiters: DEFAULT_MAX_WAITERS,
            report_only: false,
            outcomes: Outcomes::None,
            rules: Vec::new(),
        }
    }

    /// Returns the number by which checks name the rule.
    pub(crate) fn add_rule(&mut self, name: Cow<'static, str>) -> usize {
        self.rules.push(name);
        self.rules.len() - 1
    }

    /// The number of the rule that `setting` names.
    pub(crate) fn find_rule(
        &self,
        setting: &'static str,
        name: &str,
    ) -> Result<usize, ConfigError> {
        let found = self.rules.iter().position(|rule| rule == name);
        found.ok_or_else(|| ConfigError::new(setting, format!("no rule is named {name:?}")))
    }

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        let mut rules = self.rules.iter().enumerate();
        if let Some((_, name)) = rules.find(|&(at, name)| self.rules[..at].contains(name)) {
            let problem = format!("two rules are named {name:?}; each needs a name of its own");
            return Err(ConfigError::new("rule", problem));
        }
        if !self.max_wait.is_zero() && (self.store.is_some() || self.rules.len() > 1) {
            let problem = "only a layer with one rule and no store can wait; \
                           put the rule that waits in a layer of its own";
            return Err(ConfigError::new("max_wait", problem));
        }
        Ok(())
    }
}

impl fmt::Debug for LimiterSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("rules", &self.rules)
            .field("has_store", &self.store.is_some())
            .field("hooks", &self.hooks)
            .finish_non_exhaustive()
    }
}

/// The setters that the generic and the HTTP limiter share, given the path of their
/// [`LimiterSettings`] field.
macro_rules! limiter_setters {
    ($($field:ident).+) => {
        /// Keeps the buckets in `store`, so that replicas share them. By default they are in the
        /// layer's own memory. Layers on one store share the buckets of rules with the same name.
        pub fn store(mut self, store: impl $crate::rate_limit::LimitStore) -> Self {
            self.$($field).+.store = Some(::std::sync::Arc::new(store));
            self
        }

        /// How long a call to the store may take before it counts as failed. The default is 100 ms.
        pub fn store_timeout(mut self, store_timeout: ::std::time::Duration) -> Self {
            self.$($field).+.store_timeout = store_timeout;
            self
        }

        /// What decides while the store is failing. The default is a local bucket for each key.
        pub fn fallback(mut self, fallback: $crate::rate_limit::Fallback) -> Self {
            self.$($field).+.fallback = fallback;
            self
        }

        /// Lets a request wait this long for its tokens, in arrival order. One whose turn would
        /// come later is refused at once. The default is not to wait.
        ///
        /// Only a layer with one rule and no store can wait.
        pub fn max_wait(mut self, max_wait: ::std::time::Duration) -> Self {
            self.$($field).+.max_wait = max_wait;
            self
        }

        /// How many requests may wait at once, over all keys; more are refused. The default is
        /// 100,000.
        pub fn max_waiters(mut self, max_waiters: usize) -> Self {
            self.$($field).+.max_waiters = max_waiters;
            self
        }

        $crate::rate_limit::table_setters!($($field).+.table);
        $crate::util::hook_setters!($($field).+.hooks);
    };
}

pub(crate) use limiter_setters;
