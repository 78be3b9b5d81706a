//! What happened in a run, written down by observers outside the layers.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use tower_steady::event::{Event, EventKind, IdempotencyEvent, RetryEvent};
use tower_steady::idempotency::Token;
use tower_steady::time::{Clock, Instant};

use crate::scenario::{ACCOUNTS, Dice};

/// What a caller wants. It travels in the request, apart from any idempotency key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Order {
    pub account: usize,
    pub number: usize,
}

/// The final response to one call.
#[derive(Debug)]
pub struct Answer {
    pub order: Order,
    pub is_charge: bool,
    pub status: StatusCode,
    pub location: Option<http::HeaderValue>,
    pub body: Bytes,
}

#[derive(Default)]
pub struct Journal {
    /// The charges that were made, in order. A charge's id is its place here.
    pub effects: Vec<Order>,
    /// The runs of the handler that were told an earlier run was abandoned.
    pub reruns: Vec<Order>,
    /// The orders whose handler answered that it could not tell the outcome.
    pub in_doubt: Vec<Order>,
    pub answers: Vec<Answer>,
    pub accounts: [Traffic; ACCOUNTS],
    /// When each owner last claimed or renewed.
    pub last_signs_of_life: HashMap<Token, Instant>,
    /// The longest that an owner had been silent when the store said its work was running.
    pub longest_silent_owner: Duration,
    /// How many times a replica was started.
    pub starts: usize,
    pub tally: Tally,
    pub trace: Vec<String>,
}

#[derive(Default)]
pub struct Traffic {
    /// When each call entered the retry layer.
    pub calls: Vec<Instant>,
    /// When each attempt went out, and for which of `calls`.
    pub attempts: Vec<(Instant, usize)>,
    /// When each admitted request reached a limiter, and when it came out.
    pub admitted: Vec<(Instant, Instant)>,
}

/// What every part of a run shares.
#[derive(Clone)]
pub struct Observer {
    pub clock: Clock,
    pub dice: Dice,
    journal: Arc<Mutex<Journal>>,
    traced_from: Option<Instant>,
}

impl Observer {
    pub fn new(clock: Clock, dice: Dice, traced: bool) -> Self {
        Self { traced_from: traced.then(|| clock.now()), clock, dice, journal: Arc::default() }
    }

    pub fn write<T>(&self, entry: impl FnOnce(&mut Journal) -> T) -> T {
        entry(&mut self.journal.lock().unwrap())
    }

    pub fn trace(&self, line: impl fmt::Display) {
        if let Some(start) = self.traced_from {
            let line = format!("{:>10.6}  {line}", (self.clock.now() - start).as_secs_f64());
            self.write(|journal| journal.trace.push(line));
        }
    }

    pub fn note(&self, what: impl fmt::Display) {
        self.trace(&what);
        self.write(|journal| journal.tally.add(what.to_string(), 1));
    }

    pub fn listener(&self) -> impl Fn(&Event<'_>) + Send + Sync + use<> {
        let observer = self.clone();
        move |event| {
            observer.trace(event);
            let name = [event.name(), ": ", event.label()].concat();
            let name = match event.kind() {
                EventKind::Retry(RetryEvent::GaveUp { reason, .. }) => {
                    format!("{name} for {reason}")
                }
                EventKind::Idempotency(IdempotencyEvent::Started { rerun: true, .. }) => {
                    name + " again after abandoned work"
                }
                _ => name,
            };
            observer.write(|journal| journal.tally.add(name, 1));
        }
    }

    pub async fn pause(&self, millis: std::ops::Range<u64>) {
        self.clock.sleep(self.dice.millis(millis)).await;
    }
}

/// How often each fault and each outcome occurred.
#[derive(Default)]
pub struct Tally(BTreeMap<String, u64>);

impl Tally {
    pub fn add(&mut self, name: String, count: u64) {
        *self.0.entry(name).or_default() += count;
    }

    pub fn absorb(&mut self, other: Self) {
        other.0.into_iter().for_each(|(name, count)| self.add(name, count));
    }

    pub fn count(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(name, count)| writeln!(f, "{count:>12}  {name}"))
    }
}
