//! What a seed decides before its run starts.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tower_steady::rate_limit::Quota;
use tower_steady::testing::{NetworkFault, StoreFault};

pub const NETWORK_FAULTS: [NetworkFault; 5] = {
    use NetworkFault::*;
    [Refuse, LoseRequest, Disconnect, LoseReply, Duplicate]
};
pub const STORE_FAULTS: [StoreFault; 7] = {
    use StoreFault::*;
    [Fail, Hang, LoseReply, DelayReply, Duplicate, DuplicateLate, ApplyLate]
};

pub const REPLICAS: usize = 3;
pub const ACCOUNTS: usize = 2;
pub const LEASE: Duration = Duration::from_secs(1);
pub const STORE_DELAY: Duration = Duration::from_millis(20);
pub const STORE_LATENESS: Duration = Duration::from_millis(900);
pub const ACCOUNT_QUOTA: Quota = Quota::per_second(3);
/// One replica's share of [`ACCOUNT_QUOTA`] while the store is down.
pub const FALLBACK_QUOTA: Quota = Quota::per_second(1);
pub const PACE: Quota = Quota::per_second(8).with_burst(5);
pub const MAX_ATTEMPTS: u32 = 6;

/// Each kind of fault is left out of many runs: one fault often hides the damage of another.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub network_faults: Vec<(NetworkFault, f64)>,
    pub store_faults: Vec<(StoreFault, f64)>,
    pub store_outage: Option<StoreFault>,
    pub crashes: usize,
    /// Whether replicas finish a handler whose client has gone.
    pub finishes_orphans: bool,
    /// Whether the limiter uses local buckets while its store is down, or refuses.
    pub falls_back_locally: bool,
    pub duplicates_wait: bool,
    pub reruns_abandoned: bool,
    pub retry_reserve: u32,
}

impl Scenario {
    pub fn draw(dice: &Dice) -> Self {
        let store_is_bad = dice.chance(0.6);
        Self {
            network_faults: dice.some_of(NETWORK_FAULTS, 0.15),
            store_faults: if store_is_bad { dice.some_of(STORE_FAULTS, 0.08) } else { Vec::new() },
            store_outage: (store_is_bad && dice.chance(0.4)).then(|| {
                [StoreFault::Fail, StoreFault::Hang, StoreFault::LoseReply][dice.below(3)]
            }),
            crashes: if dice.chance(0.4) { 1 + dice.below(3) } else { 0 },
            finishes_orphans: dice.chance(0.75),
            falls_back_locally: dice.chance(0.5),
            duplicates_wait: dice.chance(0.5),
            reruns_abandoned: dice.chance(0.15),
            retry_reserve: [2, 100][dice.below(2)],
        }
    }

    /// Whether anything but the handler itself can leave an outcome in doubt.
    pub fn can_lose_work(&self) -> bool {
        !self.store_faults.is_empty()
            || self.store_outage.is_some()
            || self.crashes > 0
            || !self.finishes_orphans
    }
}

/// The run's own randomness, apart from what the layers draw from the executor's clock.
#[derive(Clone)]
pub struct Dice(Arc<Mutex<Xoshiro256PlusPlus>>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Xoshiro256PlusPlus::seed_from_u64(seed ^ 0xD1CE << 48))))
    }

    pub fn chance(&self, share: f64) -> bool {
        self.0.lock().unwrap().random_bool(share)
    }

    pub fn below(&self, end: usize) -> usize {
        self.0.lock().unwrap().random_range(0..end)
    }

    pub fn millis(&self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.0.lock().unwrap().random_range(range))
    }

    fn some_of<T, const N: usize>(&self, faults: [T; N], share: f64) -> Vec<(T, f64)> {
        faults.into_iter().filter(|_| self.chance(0.5)).map(|fault| (fault, share)).collect()
    }
}
