//! Timers for deadlines that are seldom reached.
//!
//! Setting or dropping a `Delay` wakes the timer's thread, which costs more than a call to Redis
//! does. So the deadlines that one thread sets at about the same time share a `Delay` that fires
//! before any of them. Only those that are still there then need one of their own.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_timer::Delay;
use parking_lot::Mutex;
use slab::Slab;

use super::{Instant, saturating_nanos};

/// A shared `Delay` lasts a power of two of nanoseconds: from about 1 ms to about 17 s.
const SHORTEST: u32 = 20;
const LONGEST: u32 = 34;
const LENGTHS: usize = (LONGEST - SHORTEST + 1) as usize;

/// Until when a bell takes new listeners, and the bell.
type OpenBell = (Instant, Arc<Bell>);

thread_local! {
    /// The latest bell of each length.
    static LATEST: [Cell<Option<OpenBell>>; LENGTHS] =
        const { [const { Cell::new(None) }; LENGTHS] };
}

/// `None` once it has rung. Until then it is kept alive by its own `Delay`, whose waker it is.
struct Bell(Mutex<Option<Unrung>>);

#[derive(Default)]
struct Unrung {
    delay: Option<Delay>,
    listeners: Slab<Waker>,
}

impl Bell {
    #[expect(clippy::disallowed_methods, reason = "it serves only the real clock")]
    fn ringing_in(duration: Duration) -> Arc<Self> {
        let bell = Arc::new(Self(Mutex::new(Some(Unrung::default()))));
        let (mut delay, waker) = (Delay::new(duration), Waker::from(bell.clone()));
        if Pin::new(&mut delay).poll(&mut Context::from_waker(&waker)).is_ready() {
            waker.wake();
        } else if let Some(unrung) = &mut *bell.0.lock() {
            unrung.delay = Some(delay);
        }
        bell
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        // A waker may drop its task, and with it a listener, so the lock must be free by then.
        let unrung = self.0.lock().take();
        unrung.into_iter().flat_map(|unrung| unrung.listeners).for_each(|(_, waker)| waker.wake());
    }
}

/// A timer that fires no later than it was asked to, and usually well before.
pub(super) struct SharedTimer {
    bell: Arc<Bell>,
    place: Option<usize>,
}

impl SharedTimer {
    /// `None` if `duration` is too short to share, or the thread is ending.
    pub(super) fn within(duration: Duration, now: Instant) -> Option<Self> {
        let power = saturating_nanos(duration).checked_ilog2()?.min(LONGEST);
        let index = power.checked_sub(SHORTEST)? as usize;
        let length = Duration::from_nanos(1 << power);
        let bell = LATEST.try_with(|latest| {
            let open = latest[index].take().filter(|(open_until, _)| now < *open_until);
            let (open_until, bell) =
                open.unwrap_or_else(|| (now + length / 2, Bell::ringing_in(length)));
            latest[index].set(Some((open_until, bell.clone())));
            bell
        });
        Some(Self { bell: bell.ok()?, place: None })
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let mut waker = cx.waker().clone();
        match (&mut *self.bell.0.lock(), self.place) {
            (None, _) => return Poll::Ready(()),
            (Some(unrung), None) => self.place = Some(unrung.listeners.insert(waker)),
            (Some(unrung), Some(place)) => std::mem::swap(&mut unrung.listeners[place], &mut waker),
        }
        Poll::Pending
    }
}

impl Drop for SharedTimer {
    fn drop(&mut self) {
        if let Some(place) = self.place {
            let _waker = self.bell.0.lock().as_mut().map(|unrung| unrung.listeners.remove(place));
        }
    }
}

crate::util::opaque_debug!(SharedTimer);
