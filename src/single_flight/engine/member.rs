use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::task::waker_ref;

use super::Flights;
use super::alarm::AlarmKind;
use super::flight::Flight;
use super::seats::SeatId;
use super::state::{Effects, SharedValue, State, Step, Timing};
use super::work::{BoxWork, Finished};
use crate::error::SingleFlightError;
use crate::event::SingleFlightEvent;
use crate::time::{Instant, Sleep};
use crate::util::sync::Mutex;

/// The longest that a crowd is held up when the one member that was woken is no longer polled.
const WATCHDOG: Duration = Duration::from_millis(100);

/// One caller's part in a flight. Dropping it leaves the flight.
pub(crate) struct Member<T> {
    flights: Arc<Flights<T>>,
    flight: Arc<Flight<T>>,
    seat: SeatId,
    role: Role,
}

enum Role {
    /// Its own work is due to run, and the flight does not have it.
    Holder,
    /// The flight has its work.
    Owner,
    Waiter {
        deadline: Instant,
        timer: Option<Box<Sleep>>,
    },
    Left,
}

/// What a member that was polled has come to.
pub(crate) enum Turn<T> {
    /// It must run its own work.
    TakeOver,
    /// Its own work has ended.
    Finished(BoxWork<T>),
    Shared(T),
    TimedOut(SingleFlightError),
}

/// How a call whose work has the output `O` ended.
pub(crate) enum Outcome<O, T> {
    Own(O),
    Shared(T),
    TimedOut(SingleFlightError),
}

impl<T> Member<T> {
    pub(super) fn first(flights: Arc<Flights<T>>, flight: Arc<Flight<T>>) -> Self {
        Self { flights, flight, seat: SeatId::First, role: Role::Holder }
    }

    pub(super) fn waiter(
        flights: Arc<Flights<T>>,
        flight: Arc<Flight<T>>,
        seat: SeatId,
        deadline: Instant,
    ) -> Self {
        Self { flights, flight, seat, role: Role::Waiter { deadline, timer: None } }
    }

    /// Whether it must [`start`](Self::start) its own work, or run it and [`finish`](Self::finish).
    pub(crate) fn must_run(&self) -> bool {
        matches!(self.role, Role::Holder)
    }

    /// Gives the flight this member's work.
    pub(crate) fn start(&mut self, work: BoxWork<T>) {
        self.role = Role::Owner;
        self.update(|state, effects| state.park(work, true, effects));
    }

    /// Ends this member's own work and leaves. `share` is called only if somebody waits; they get
    /// its value, or one of them takes over.
    pub(crate) fn finish(&mut self, share: impl FnOnce() -> Option<T>) {
        let seat = self.seat;
        self.role = Role::Holder;
        let was_alone = self.update(|state, effects| {
            (state.waiters() == 0).then(|| state.leave(seat, false, effects)).is_some()
        });
        if was_alone {
            self.role = Role::Left;
        } else {
            self.conclude_and_leave(share().map(shared_value));
        }
    }

    fn conclude_and_leave(&mut self, value: Option<SharedValue<T>>) {
        self.role = Role::Left;
        self.update(|state, effects| {
            state.conclude(value, None, effects);
            state.leave(self.seat, false, effects);
        });
    }

    fn leave(&mut self) {
        let is_waiter = match self.role {
            Role::Left => return,
            Role::Holder => return self.conclude_and_leave(None),
            Role::Owner => false,
            Role::Waiter { .. } => true,
        };
        self.role = Role::Left;
        let settings = &self.flights.settings;
        let open_until = (!is_waiter).then(|| settings.hooks.clock.now() + settings.max_wait);
        self.update(|state, effects| {
            if let Some(open_until) = open_until {
                state.close_after(self.seat, open_until);
            }
            state.leave(self.seat, is_waiter, effects);
        });
    }

    #[inline]
    fn update<R>(&self, change: impl FnOnce(&mut State<T>, &mut Effects<T>) -> R) -> R {
        self.flight.update(|| self.flights.remove(&self.flight), change)
    }

    fn deadline(&self) -> Option<Instant> {
        match self.role {
            Role::Waiter { deadline, .. } => Some(deadline),
            Role::Holder | Role::Owner | Role::Left => None,
        }
    }
}

impl<T: Clone + Send + 'static> Member<T> {
    /// Polls a member whose work, if it comes to run, belongs to the flight and has the output `O`.
    #[inline]
    pub(crate) fn poll_outcome<O: 'static>(
        &mut self,
        cx: &mut Context<'_>,
        own_work: impl FnOnce() -> BoxWork<T>,
    ) -> Poll<Outcome<O, T>> {
        let mut work = match ready!(self.poll_turn(cx)) {
            Turn::Shared(value) => return Poll::Ready(Outcome::Shared(value)),
            Turn::TimedOut(error) => return Poll::Ready(Outcome::TimedOut(error)),
            Turn::Finished(work) => work,
            Turn::TakeOver => ready!(self.drive_own(own_work(), false, cx)),
        };
        let mut output = None::<O>;
        work.as_mut().take_output(&mut output);
        Poll::Ready(Outcome::Own(output.expect("a member collects only its own work")))
    }

    #[inline]
    pub(crate) fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Turn<T>> {
        if matches!(self.role, Role::Waiter { .. })
            && let Some(value) = self.flight.with(State::leave_with_value)
        {
            self.role = Role::Left;
            return Poll::Ready(Turn::Shared(value.lock().clone()));
        }
        self.poll_steps(cx)
    }

    fn poll_steps(&mut self, cx: &mut Context<'_>) -> Poll<Turn<T>> {
        assert!(!matches!(self.role, Role::Left), "polled after completion");
        let (seat, deadline) = (self.seat, self.deadline());
        loop {
            let step =
                self.update(|state, effects| state.step(seat, deadline, cx.waker(), effects));
            let timing = match step {
                Step::Collect(finished) => {
                    self.role = Role::Left;
                    let work = finished.unwrap_or_else(|panic| resume_unwind(panic));
                    return Poll::Ready(Turn::Finished(work));
                }
                Step::Copy(value) => {
                    self.role = Role::Left;
                    return Poll::Ready(Turn::Shared(value.lock().clone()));
                }
                Step::TakeOver { set_watchdog } => {
                    self.role = Role::Holder;
                    self.flights.settings.hooks.emit(|| SingleFlightEvent::TookOver {});
                    self.set_watchdog_if(set_watchdog);
                    return Poll::Ready(Turn::TakeOver);
                }
                Step::Drive { work, set_watchdog } if deadline.is_none() => {
                    return self.drive_own(work, set_watchdog, cx).map(Turn::Finished);
                }
                Step::Drive { work, set_watchdog } => match self.drive(work, set_watchdog, cx) {
                    Ok(timing) => timing,
                    Err(finished) => {
                        self.deliver(finished);
                        continue;
                    }
                },
                Step::Wait(timing) => timing,
            };
            return self.poll_deadline(timing, cx).map(Turn::TimedOut);
        }
    }

    /// Polls the work once. It goes back to the flight unless it has finished.
    fn drive(
        &self,
        mut work: BoxWork<T>,
        set_watchdog: bool,
        cx: &Context<'_>,
    ) -> Result<Timing, Finished<T>> {
        let waker = waker_ref(&self.flight);
        // A panic belongs to the work's owner, who need not be this member.
        let polled = catch_unwind(AssertUnwindSafe(|| {
            self.set_watchdog_if(set_watchdog);
            work.as_mut().poll_work(&mut Context::from_waker(&waker))
        }));
        match polled {
            Ok(Poll::Pending) => Ok(self.update(|state, effects| {
                let timing = state.wait(self.seat, self.deadline(), cx.waker(), effects);
                state.park(work, false, effects);
                timing
            })),
            Ok(Poll::Ready(())) => Err(Ok(work)),
            Err(panic) => {
                let _ = catch_unwind(AssertUnwindSafe(|| drop(work)));
                Err(Err(panic))
            }
        }
    }

    fn drive_own(
        &mut self,
        work: BoxWork<T>,
        set_watchdog: bool,
        cx: &Context<'_>,
    ) -> Poll<BoxWork<T>> {
        self.role = Role::Owner;
        let Err(mut finished) = self.drive(work, set_watchdog, cx) else { return Poll::Pending };
        self.finish(|| share(&mut finished));
        Poll::Ready(finished.unwrap_or_else(|panic| resume_unwind(panic)))
    }

    /// Ends another member's work.
    fn deliver(&self, mut finished: Finished<T>) {
        let value = share(&mut finished).map(shared_value);
        self.update(|state, effects| state.conclude(value, Some(finished), effects));
    }

    fn set_watchdog_if(&self, claimed: bool) {
        if claimed {
            let sleep = self.flights.settings.hooks.clock.sleep(WATCHDOG);
            self.flight.set_alarm(AlarmKind::Watchdog, sleep);
        }
    }

    fn poll_deadline(&mut self, timing: Timing, cx: &mut Context<'_>) -> Poll<SingleFlightError> {
        let settings = &self.flights.settings;
        let clock = &settings.hooks.clock;
        match (timing, &mut self.role) {
            (Timing::SetAlarm(at), _) => {
                self.flight.set_alarm(AlarmKind::Deadline, clock.sleep_until(at));
                Poll::Pending
            }
            (Timing::OwnTimer, Role::Waiter { deadline, timer }) => {
                let timer = timer.get_or_insert_with(|| Box::new(clock.sleep_until(*deadline)));
                ready!(timer.poll_overdue(cx));
                let max_wait = settings.max_wait;
                settings.hooks.emit(|| SingleFlightEvent::WaitTimedOut { max_wait });
                self.leave();
                Poll::Ready(SingleFlightError::wait_timed_out(max_wait))
            }
            (Timing::Covered | Timing::OwnTimer, _) => Poll::Pending,
        }
    }
}

impl<T> Drop for Member<T> {
    #[inline]
    fn drop(&mut self) {
        if !matches!(self.role, Role::Left) {
            self.leave();
        }
    }
}

/// What the waiters get from finished work. A panic in making it counts as the work's own.
fn share<T>(finished: &mut Finished<T>) -> Option<T> {
    let work = finished.as_mut().ok()?;
    catch_unwind(AssertUnwindSafe(|| work.as_mut().share())).unwrap_or_else(|panic| {
        *finished = Err(panic);
        None
    })
}

fn shared_value<T>(value: T) -> SharedValue<T> {
    Arc::new(Mutex::new(value))
}
