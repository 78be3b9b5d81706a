use tower::{Service, ServiceExt};
use tower_steady::testing::{MiniExecutor, MockService, Reply};

use crate::{ms, panic_message};

fn doubler(executor: &MiniExecutor) -> MockService<u32, u32, &'static str> {
    MockService::from_fn(executor.clock(), |n| Reply::ok(n * 2).after(ms(10)))
}

#[test]
fn a_call_without_readiness_is_caught() {
    let executor = MiniExecutor::new();
    let mut mock = doubler(&executor);
    assert!(panic_message(|| mock.call(1)).contains("without readiness"));

    executor.block_on(mock.ready()).unwrap();
    assert!(panic_message(|| mock.clone().call(1)).contains("without readiness"), "a clone");
    assert_eq!(executor.block_on(mock.call(1)), Ok(2));
    assert!(panic_message(|| mock.call(1)).contains("without readiness"), "a second call");
}

#[test]
fn readiness_can_be_held_and_failed() {
    let executor = MiniExecutor::new();
    let mock = doubler(&executor);
    mock.set_ready(false);
    let call = executor.spawn(mock.clone().oneshot(2));
    executor.advance(ms(50));
    mock.set_ready(true);
    assert_eq!(executor.block_on(call), Ok(Ok(4)));
    assert_eq!(mock.call_times(), [ms(50)]);

    mock.fail_next_ready("closed");
    assert_eq!(executor.block_on(mock.clone().oneshot(2)), Err("closed"));
    assert_eq!(executor.block_on(mock.oneshot(2)), Ok(4));
}

#[test]
fn a_script_hangs_panics_and_ends() {
    let executor = MiniExecutor::new();
    let script = [Reply::hang().after(ms(1)), Reply::panic()];
    let mock = MockService::<(), (), ()>::script(executor.clock(), script);
    let hung = executor.spawn(mock.clone().oneshot(()));
    assert_eq!((executor.run(), mock.in_flight()), (0, 1));
    hung.cancel();
    let call = || executor.block_on(mock.clone().oneshot(()));
    assert!(panic_message(call).contains("as scripted"));
    assert!(panic_message(call).contains("more often than scripted"));
    assert_eq!((mock.in_flight(), mock.cancelled()), (0, 1));
}
