use tower::{Layer, ServiceExt};
use tower_steady::spawn::Spawner;
use tower_steady::testing::{LossyLayer, MiniExecutor, MockService, NetworkFault, Reply};

use crate::ms;

/// Offers `spawner` three tasks of 100 ms, as duplicated requests, and returns the service.
fn offer_three_tasks(
    executor: &MiniExecutor,
    spawner: &Spawner,
) -> MockService<(), (), std::io::Error> {
    let work = MockService::from_fn(executor.clock(), |()| Reply::ok(()).after(ms(100)));
    let network = LossyLayer::builder(executor.clock(), spawner.clone());
    let network = network.chance(NetworkFault::Duplicate, 1.0).build();
    for _ in 0..3 {
        executor.spawn(network.layer(work.clone()).oneshot(()));
    }
    executor.run_until_stalled();
    work
}

#[test]
fn tasks_are_capped_and_can_be_awaited() {
    let executor = MiniExecutor::new();
    let spawner = executor.spawner().max_tasks(2);
    let work = offer_three_tasks(&executor, &spawner);
    assert_eq!((spawner.running(), work.calls()), (2, 3 + 2));

    let impatient = executor.spawn(spawner.drained());
    executor.run_until_stalled();
    impatient.cancel();
    executor.block_on(spawner.drained());
    assert_eq!((executor.elapsed(), spawner.running()), (ms(100), 0));
}

#[test]
fn a_spawner_that_cannot_spawn_neither_panics_nor_leaks() {
    for spawner in [
        Spawner::none(),
        Spawner::new(|task| drop(tokio::spawn(task))),
        #[cfg(feature = "tokio")]
        Spawner::tokio(),
    ] {
        let executor = MiniExecutor::new();
        assert_eq!((offer_three_tasks(&executor, &spawner).calls(), spawner.running()), (3, 0));
    }
}
