use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tower::BoxError;

use super::ending::{Ending, Shared, share_errors_setter};
use super::engine::Turn;
use super::{Flights, Member, Settings, flight_counters, flight_setters};
use crate::key::{Key, ToKey};
use crate::util::opaque_debug;

/// Single flight for closures that give a `T`. Clones share their flights.
///
/// The work runs in its caller, so it may borrow and need not be `Send`. It also ends with its
/// caller: if that one is dropped, one waiter runs its own closure. While it is not polled, the
/// others wait, up to their deadline.
///
/// ```
/// use std::{cell::Cell, io, time::Duration};
/// use futures::future::join;
/// use tower_steady::{single_flight::FlightGroup, testing::MiniExecutor};
///
/// let executor = MiniExecutor::new();
/// let clock = executor.clock();
/// let rates = FlightGroup::builder().clock(clock.clone()).build();
///
/// let lookups = Cell::new(0);
/// let look_up = || async {
///     lookups.set(lookups.get() + 1);
///     clock.sleep(Duration::from_millis(100)).await;
///     io::Result::Ok(108)
/// };
/// let (a, b) = executor.block_on(join(rates.run("EUR", look_up), rates.run("EUR", look_up)));
/// assert_eq!((a?, b?, lookups.get()), (108, 108, 1));
/// # Ok::<(), tower::BoxError>(())
/// ```
pub struct FlightGroup<T> {
    flights: Arc<Flights<Shared<T>>>,
    share_errors: bool,
}

impl<T> FlightGroup<T> {
    /// A group with the default settings.
    #[must_use]
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// Like [`new`](Self::new), with more settings.
    pub fn builder() -> FlightGroupBuilder<T> {
        FlightGroupBuilder {
            settings: Settings::default(),
            share_errors: false,
            value: PhantomData,
        }
    }

    /// Runs `work`, unless a call with this key is running, whose value it then shares.
    ///
    /// Nothing happens until the future is polled. Its error is the work's own, unwrapped, or a
    /// [`SingleFlightError`](crate::error::SingleFlightError).
    pub fn run<F, Fut, E>(&self, key: impl ToKey, work: F) -> RunFuture<T, F, Fut>
    where
        F: FnOnce() -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
        T: Clone + Send + 'static,
    {
        RunFuture {
            place: Some(Place::Outside(self.flights.clone(), key.to_key())),
            work: Some(work),
            running: None,
            share_errors: self.share_errors,
        }
    }

    flight_counters!(flights);
}

impl<T> Default for FlightGroup<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Clone for FlightGroup<T> {
    fn clone(&self) -> Self {
        Self { flights: self.flights.clone(), ..*self }
    }
}

/// The settings of a [`FlightGroup`].
#[must_use = "call `build` to get the group"]
pub struct FlightGroupBuilder<T> {
    settings: Settings,
    share_errors: bool,
    value: PhantomData<fn() -> T>,
}

impl<T> FlightGroupBuilder<T> {
    flight_setters!();
    share_errors_setter!();

    /// Makes the group.
    #[must_use]
    pub fn build(self) -> FlightGroup<T> {
        FlightGroup { flights: Flights::new(self.settings), share_errors: self.share_errors }
    }
}

impl<T> Clone for FlightGroupBuilder<T> {
    fn clone(&self) -> Self {
        Self { settings: self.settings.clone(), ..*self }
    }
}

pin_project! {
    /// The future of [`FlightGroup::run`].
    #[must_use = "futures do nothing unless polled"]
    pub struct RunFuture<T, F, Fut> {
        // Dropped before `place`, so that the next caller's work never overlaps this one's.
        #[pin]
        running: Option<Fut>,
        work: Option<F>,
        place: Option<Place<Shared<T>>>,
        share_errors: bool,
    }
}

enum Place<T> {
    Outside(Arc<Flights<T>>, Key),
    Inside(Member<T>),
}

impl<T, F, Fut, E> Future for RunFuture<T, F, Fut>
where
    F: FnOnce() -> Fut,
    Fut: Future<Output = Result<T, E>>,
    E: Into<BoxError>,
    T: Clone + Send + 'static,
{
    type Output = Result<T, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        // Held on the stack, so that a panic in the work hands the flight over as it unwinds.
        let mut member = match this.place.take().expect("polled after completion") {
            Place::Outside(flights, key) => match flights.join_with(key, Some(cx.waker()))? {
                (member, false) => member,
                (member, true) => {
                    *this.place = Some(Place::Inside(member));
                    return Poll::Pending;
                }
            },
            Place::Inside(member) => member,
        };
        if !member.must_run() {
            match member.poll_turn(cx) {
                Poll::Ready(Turn::Shared(shared)) => return Poll::Ready(Ok(shared?)),
                Poll::Ready(Turn::TimedOut(error)) => return Poll::Ready(Err(error.into())),
                Poll::Ready(Turn::TakeOver | Turn::Finished(_)) | Poll::Pending => {}
            }
        }
        if let Some(work) = this.work.take_if(|_| member.must_run()) {
            this.running.set(Some(work()));
        }
        let Some(Poll::Ready(result)) = this.running.as_mut().as_pin_mut().map(|run| run.poll(cx))
        else {
            *this.place = Some(Place::Inside(member));
            return Poll::Pending;
        };
        this.running.set(None);
        let mut ending = Ending::new(result, *this.share_errors);
        member.finish(|| ending.for_waiters());
        Poll::Ready(ending.for_owner())
    }
}

opaque_debug!(FlightGroup<T>);
opaque_debug!(FlightGroupBuilder<T>);
opaque_debug!(RunFuture<T, F, Fut>);
