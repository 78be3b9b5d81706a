use std::io::{self, ErrorKind};

use tower::{Layer, ServiceExt};
use tower_steady::testing::{LossyLayer, MiniExecutor, MockService, NetworkFault, Reply};

use crate::ms;

fn bank(executor: &MiniExecutor) -> MockService<(), (), io::Error> {
    MockService::from_fn(executor.clock(), |()| Reply::ok(()).after(ms(100)))
}

#[test]
fn each_fault_does_what_it_says() {
    for (fault, calls, cancelled, answer) in [
        (NetworkFault::Refuse, 0, 0, Some(Err(ErrorKind::ConnectionRefused))),
        (NetworkFault::LoseRequest, 0, 0, None),
        (NetworkFault::Disconnect, 1, 1, Some(Err(ErrorKind::ConnectionReset))),
        (NetworkFault::LoseReply, 1, 0, Some(Err(ErrorKind::ConnectionReset))),
        (NetworkFault::Duplicate, 2, 0, Some(Ok(()))),
    ] {
        let executor = MiniExecutor::new();
        let network = LossyLayer::builder(executor.clock(), executor.spawner());
        let network = network.chance(fault, 1.0).build();
        let bank = bank(&executor);
        let call = executor.spawn(network.layer(bank.clone()).oneshot(()));
        executor.run();

        let kind = |error: tower::BoxError| error.downcast::<io::Error>().unwrap().kind();
        assert_eq!(
            call.try_take().map(|result| result.unwrap().map_err(kind)),
            answer,
            "{fault:?}"
        );
        assert_eq!((bank.calls(), bank.cancelled(), network.count(fault)), (calls, cancelled, 1));
    }
}

#[test]
fn faults_and_delays_follow_their_settings() {
    let executor = MiniExecutor::seeded(3);
    let network = LossyLayer::builder(executor.clock(), executor.spawner())
        .max_delay(ms(20))
        .chance(NetworkFault::Refuse, 0.1)
        .chance(NetworkFault::LoseReply, 0.3)
        .build();
    let bank = bank(&executor);
    for _ in 0..2000 {
        executor.spawn(network.layer(bank.clone()).oneshot(()));
    }
    executor.run();
    assert!((150..250).contains(&network.count(NetworkFault::Refuse)));
    assert!((520..680).contains(&network.count(NetworkFault::LoseReply)));
    assert!((ms(135)..ms(140)).contains(&executor.elapsed()));
}
