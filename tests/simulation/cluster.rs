//! The replicas behind a load balancer, and the stores that they share.

use std::io;
use std::sync::{Arc, Mutex};

use http::{Request, Response};
use tower_steady::http::StoredResponse;
use tower_steady::testing::{FaultyStore, Handle, MiniExecutor, StoreFault};
use tower_steady::{idempotency, rate_limit};

use crate::bank::Payload;
use crate::journal::Observer;
use crate::replica::Replica;
use crate::scenario::{REPLICAS, STORE_DELAY, STORE_LATENESS, Scenario};

pub type RecordStore = FaultyStore<idempotency::MemoryStore<StoredResponse>>;

#[derive(Clone)]
pub struct Stores {
    pub limits: FaultyStore<rate_limit::MemoryStore>,
    pub records: RecordStore,
}

#[derive(Clone)]
pub struct Cluster {
    pub stores: Stores,
    scenario: Arc<Scenario>,
    observer: Observer,
    /// Every process that has stood in each place. The last one serves.
    places: Arc<Mutex<[Vec<Replica>; REPLICAS]>>,
}

fn faulty<S>(store: S, scenario: &Scenario, executor: &MiniExecutor) -> FaultyStore<S> {
    let builder = FaultyStore::builder(store, executor.clock(), executor.spawner())
        .max_delay(STORE_DELAY)
        .lateness(STORE_LATENESS);
    let faults = scenario.store_faults.iter();
    faults.fold(builder, |builder, &(fault, share)| builder.chance(fault, share)).build()
}

impl Cluster {
    pub fn start(scenario: &Scenario, observer: &Observer, executor: &MiniExecutor) -> Self {
        let limits = rate_limit::MemoryStore::builder().clock(executor.clock()).build();
        let records = idempotency::MemoryStore::builder().clock(executor.clock()).build();
        let stores = Stores {
            limits: faulty(limits, scenario, executor),
            records: faulty(records, scenario, executor),
        };
        let first = |_| vec![Replica::start(scenario, &stores, observer, &executor.handle())];
        let places = Arc::new(Mutex::new(std::array::from_fn(first)));
        Self { stores, scenario: Arc::new(scenario.clone()), observer: observer.clone(), places }
    }

    fn serving(&self, place: usize) -> Replica {
        self.places.lock().unwrap()[place].last().unwrap().clone()
    }

    pub fn every_process(&self) -> Vec<Replica> {
        self.places.lock().unwrap().concat()
    }

    pub async fn serve(self, request: Request<Payload>) -> io::Result<Response<Payload>> {
        let place = self.observer.dice.below(REPLICAS);
        let order = request.extensions().get::<crate::journal::Order>().copied().unwrap();
        self.observer
            .trace(format_args!("replica {place} gets {} for {order:?}", request.method()));
        self.serving(place).serve(request).await
    }

    pub async fn crash_and_restart(self, tasks: Handle) {
        for _ in 0..self.scenario.crashes {
            self.observer.pause(100..1500).await;
            let place = self.observer.dice.below(REPLICAS);
            self.observer.note("fault: replica crashed");
            self.serving(place).kill();
            self.observer.pause(0..500).await;
            let successor = Replica::start(&self.scenario, &self.stores, &self.observer, &tasks);
            self.places.lock().unwrap()[place].push(successor);
        }
    }

    pub async fn store_outage(self, fault: StoreFault) {
        self.observer.pause(0..2000).await;
        self.observer.note("fault: store outage");
        self.stores.limits.begin_outage(fault);
        self.stores.records.begin_outage(fault);
        let longest = if self.observer.dice.chance(0.2) { 40_000 } else { 3000 };
        self.observer.pause(200..longest).await;
        self.stores.limits.end_outage();
        self.stores.records.end_outage();
    }
}
