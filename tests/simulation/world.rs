//! One run, from a seed to the moment that nothing more can happen.

use std::time::Duration;

use tower_steady::testing::{LossyLayer, MiniExecutor};

use crate::client::{Call, Client};
use crate::cluster::Cluster;
use crate::journal::{Journal, Observer, Order};
use crate::scenario::{ACCOUNTS, Dice, NETWORK_FAULTS, STORE_FAULTS, Scenario};

pub struct Run {
    pub scenario: Scenario,
    pub journal: Journal,
    /// What is still held at the end. Each count must be zero.
    pub leftovers: Vec<(&'static str, usize)>,
}

pub fn run(seed: u64, traced: bool) -> Run {
    let executor = MiniExecutor::seeded(seed);
    let dice = Dice::new(seed);
    let scenario = Scenario::draw(&dice);
    let observer = Observer::new(executor.clock(), dice.clone(), traced);

    let cluster = Cluster::start(&scenario, &observer, &executor);
    executor.spawn(cluster.clone().crash_and_restart(executor.handle()));
    if let Some(fault) = scenario.store_outage {
        executor.spawn(cluster.clone().store_outage(fault));
    }

    let network = LossyLayer::builder(executor.clock(), executor.spawner());
    let faults = scenario.network_faults.iter();
    let network = faults.fold(network, |network, &(fault, share)| network.chance(fault, share));
    let network = network.max_delay(dice.millis(1..300)).build();

    let clients: [_; ACCOUNTS] = std::array::from_fn(|account| {
        Client::new(account, &scenario, &observer, &network, cluster.clone())
    });
    for (account, client) in clients.iter().enumerate() {
        for number in 0..2 + dice.below(4) {
            let (call, times) = match dice.below(5) {
                0 => (Call::Lookup, 3),
                1 | 2 => (Call::Charge, 1),
                _ => (Call::KeyedCharge, 1 + dice.below(3)),
            };
            for _ in 0..times {
                executor
                    .spawn_named("caller", client.clone().call(call, Order { account, number }));
            }
        }
    }
    executor.run();

    let leftovers = leftovers(&executor, &cluster, &clients);
    let mut journal = observer.write(std::mem::take);
    for fault in NETWORK_FAULTS {
        journal.tally.add(format!("network: {fault:?}"), network.count(fault));
    }
    for fault in STORE_FAULTS {
        let count = cluster.stores.limits.count(fault) + cluster.stores.records.count(fault);
        journal.tally.add(format!("store: {fault:?}"), count);
    }
    Run { scenario, journal, leftovers }
}

fn leftovers(
    executor: &MiniExecutor,
    cluster: &Cluster,
    clients: &[Client],
) -> Vec<(&'static str, usize)> {
    let processes = cluster.every_process();
    let mut left = vec![("timers", executor.live_timers())];
    // Long enough for every bucket to fill and every record to expire.
    executor.advance(Duration::from_secs(2 * 24 * 60 * 60));
    for process in &processes {
        process.limits.sweep();
        left.extend([
            ("background tasks", process.spawner.running()),
            ("limiter keys", process.limits.key_count()),
            ("idempotency keys", process.keys.key_count()),
            ("idempotency waiters", process.keys.waiter_count()),
            ("flights", process.flights.flight_count()),
            ("flight waiters", process.flights.waiter_count()),
        ]);
    }
    left.extend(clients.iter().map(|client| ("pace waiters", client.pace.waiter_count())));
    let buckets = cluster.stores.limits.get_ref();
    buckets.sweep();
    left.push(("shared buckets", buckets.key_count()));
    left.push(("shared records", cluster.stores.records.get_ref().record_count()));

    // A process that is still up has one task, which takes its background work.
    processes.iter().for_each(|process| process.kill());
    executor.run();
    left.push(("tasks", executor.live_tasks()));
    left
}
