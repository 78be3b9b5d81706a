use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tower::{Layer, ServiceExt};
use tower_steady::event::Event;
use tower_steady::retry::{Budget, Jitter, RetryBuilder, RetryLayer, RetryPolicy, Retryable};
use tower_steady::testing::{MiniExecutor, MockService, Reply};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    Busy,
    BusyFor(Duration),
    Declined,
}

impl Retryable for Fault {
    fn is_retryable(&self) -> bool {
        *self != Self::Declined
    }

    fn retry_after(&self) -> Option<Duration> {
        if let Self::BusyFor(delay) = self { Some(*delay) } else { None }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

impl std::error::Error for Fault {}

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) fn exact() -> RetryPolicy {
    RetryPolicy::new().jitter(Jitter::None)
}

pub(crate) fn always(executor: &MiniExecutor, fault: Fault) -> MockService<(), (), Fault> {
    MockService::from_fn(executor.clock(), move |_| Reply::err(fault))
}

/// An executor, and a log of what the layers built on it reported.
pub(crate) struct Bench {
    pub(crate) executor: MiniExecutor,
    log: Arc<Mutex<Vec<String>>>,
}

impl Bench {
    pub(crate) fn new() -> Self {
        Self::seeded(0)
    }

    pub(crate) fn seeded(seed: u64) -> Self {
        Self { executor: MiniExecutor::seeded(seed), log: Arc::default() }
    }

    pub(crate) fn builder(&self, policy: RetryPolicy) -> RetryBuilder {
        let log = self.log.clone();
        RetryLayer::builder(policy)
            .clock(self.executor.clock())
            .on_event(move |event: &Event| log.lock().unwrap().push(event.to_string()))
    }

    pub(crate) fn events(&self) -> Vec<String> {
        self.log.lock().unwrap().clone()
    }

    pub(crate) fn last_event(&self) -> String {
        self.events().pop().unwrap()
    }

    /// The waits of one call that always fails with `fault`.
    pub(crate) fn waits(&self, policy: RetryPolicy, fault: Fault) -> Vec<Duration> {
        self.waits_of(self.builder(policy).budget(Budget::unlimited()), fault)
    }

    pub(crate) fn waits_of(&self, builder: RetryBuilder, fault: Fault) -> Vec<Duration> {
        let mock = always(&self.executor, fault);
        let result = self.executor.block_on(builder.build().layer(mock.clone()).oneshot(()));
        assert_eq!(result, Err(fault));
        mock.call_times().windows(2).map(|pair| pair[1] - pair[0]).collect()
    }
}
