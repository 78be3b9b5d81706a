use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use parking_lot::{Condvar, Mutex};

/// Runs a future to its end on this thread, on real time, with no runtime.
///
/// The thread is parked while the future waits, and any thread may wake it. Since a wake can always
/// come from elsewhere, this cannot detect a deadlock; [`MiniExecutor`](crate::testing::MiniExecutor) can.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    let mut future = pin!(future.into_future());
    let parker = Arc::new(Parker::default());
    let waker = Waker::from(parker.clone());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => parker.park(),
        }
    }
}

/// Not `thread::park`, whose one token a future that parks inside `poll` would use up.
#[derive(Default)]
struct Parker {
    woken: Mutex<bool>,
    signal: Condvar,
}

impl Parker {
    fn park(&self) {
        let mut woken = self.woken.lock();
        self.signal.wait_while(&mut woken, |woken| !*woken);
        *woken = false;
    }
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        *self.woken.lock() = true;
        self.signal.notify_one();
    }
}
