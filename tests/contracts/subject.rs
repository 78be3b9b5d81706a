//! Every layer in one shape, so that one check serves them all.

use std::sync::{Arc, Mutex};

use tower::BoxError;
use tower::util::BoxCloneSyncService;
use tower_steady::event::Event;
use tower_steady::spawn::Spawner;
use tower_steady::time::Clock;

/// Answers a key with that key. Boxing also proves a service `Clone + Send + Sync`.
pub type Stack = BoxCloneSyncService<u32, u32, BoxError>;

pub type Make = fn(Parts) -> Subject;

pub struct Parts {
    pub inner: Stack,
    pub clock: Clock,
    pub spawner: Spawner,
    pub wire: Tripwire,
}

pub struct Subject {
    pub stack: Stack,
    /// How many waiters and table entries the layer holds.
    pub held: Box<dyn Fn() -> usize>,
    /// Whether this error is the layer doing its job, given whether another caller was harmed.
    pub may_refuse: fn(&BoxError, bool) -> bool,
}

impl Subject {
    pub fn new(stack: Stack) -> Self {
        Self { stack, held: Box::new(|| 0), may_refuse: |_, _| false }
    }

    pub fn holding(self, held: impl Fn() -> usize + 'static) -> Self {
        Self { held: Box::new(held), ..self }
    }

    pub fn refusing(self, may_refuse: fn(&BoxError, bool) -> bool) -> Self {
        Self { may_refuse, ..self }
    }
}

/// Every user callback crosses it, and once armed it panics in one of them.
#[derive(Clone, Default)]
pub struct Tripwire(Arc<Mutex<Wire>>);

#[derive(Default)]
struct Wire {
    crossings_left: Option<usize>,
    tripped: Option<&'static str>,
}

/// The payload of the wire's panic. Any other panic fails the test.
pub struct Tripped;

impl Tripwire {
    pub fn arm(&self, spared: usize) {
        self.0.lock().unwrap().crossings_left = Some(spared);
    }

    pub fn disarm(&self) {
        self.0.lock().unwrap().crossings_left = None;
    }

    pub fn tripped(&self) -> Option<&'static str> {
        self.0.lock().unwrap().tripped
    }

    pub fn cross(&self, callback: &'static str) {
        let mut wire = self.0.lock().unwrap();
        let Some(left) = wire.crossings_left else { return };
        wire.crossings_left = left.checked_sub(1);
        if left == 0 {
            wire.tripped = Some(callback);
            drop(wire);
            std::panic::resume_unwind(Box::new(Tripped));
        }
    }

    /// `body` as a callback that crosses the wire first.
    pub fn callback<A: ?Sized, T, F: Fn(&A) -> T>(
        &self,
        name: &'static str,
        body: F,
    ) -> impl Fn(&A) -> T + use<A, T, F> {
        let wire = self.clone();
        move |argument| {
            wire.cross(name);
            body(argument)
        }
    }

    pub fn listener(&self) -> impl Fn(&Event<'_>) + use<> {
        let wire = self.clone();
        move |_| wire.cross("listener")
    }
}
