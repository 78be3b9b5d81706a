use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::attempt::{Attempt, Debt};
use super::lease::Lease;
use super::running::{Panic, Running};
use super::settle::Settle;
use super::{Ending, Engine, Job, News, Run, Work};
use crate::error::{IdempotencyError, IdempotencyErrorKind, StoreError, StoreErrorKind};
use crate::event::IdempotencyEvent;
use crate::idempotency::{Fingerprint, Record, RecordState};
use crate::key::Key;
use crate::store::StoreFuture;
use crate::time::{Instant, Sleep};

/// The pauses between polls of a key that another process holds.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(500);

/// How a call ended.
pub(crate) enum Outcome<V, O> {
    /// Its own work ran, or its service failed to become ready.
    Ran(O),
    Replayed(V),
    Refused(IdempotencyError),
}

type Detach<V, J> = fn(Running<J>, Attempt<V>);

/// One call with a key. Nothing happens until it is polled.
///
/// A future that holds one should take `J` and `O` from parameters of its own. Rust proves an `async`
/// block `Send` with all lifetimes erased, and then cannot resolve a field's associated type if
/// that needs a bound such as `BoxError: Into<BoxError>`.
pub(crate) struct Call<V, W, J = <W as Work<V>>::Job, O = <J as Job<V>>::Output>
where
    V: Clone + Send + 'static,
{
    state: State<V, J, O>,
    /// Until it starts.
    work: Option<W>,
    /// Until it moves into [`State::Settling`].
    attempt: Option<Attempt<V>>,
    wait: Option<Wait>,
    /// Set where the job is known to be `Send + 'static`, which `Drop` cannot ask for.
    detach: Option<Detach<V, J>>,
}

#[allow(clippy::large_enum_variant, reason = "a box would cost every call an allocation")]
enum State<V: Clone + Send + 'static, J, O> {
    Start,
    /// `again` is set when the claim only confirms a grant that has grown old.
    Claiming {
        call: StoreFuture<Record<V>>,
        sent: Instant,
        again: bool,
    },
    Waiting {
        ask_at: Instant,
        sleep: Sleep,
    },
    /// The key is ours and the work is not yet ready.
    Granted {
        lease: Lease,
        run: Run,
        just_confirmed: bool,
    },
    Running(Running<J>),
    Settling(Settle<V>, Result<Outcome<V, O>, Panic>),
    Over,
}

struct Wait {
    since: Instant,
    pause: Duration,
}

impl<V, W, J, O> Call<V, W, J, O>
where
    V: Clone + Send + 'static,
    W: Work<V, Job = J>,
    J: Job<V, Output = O>,
{
    /// A call whose work is dropped with it.
    #[inline]
    pub(crate) fn new(
        engine: Arc<Engine<V>>,
        key: Key,
        fingerprint: Option<Fingerprint>,
        work: W,
    ) -> Self {
        let attempt = Some(Attempt::new(engine, key, fingerprint));
        Self { state: State::Start, work: Some(work), attempt, wait: None, detach: None }
    }

    /// Lets the engine's spawner finish the work if this call is dropped.
    #[inline]
    pub(crate) fn detachable(mut self) -> Self
    where
        J: Send + 'static,
    {
        self.detach = Some(Running::detach);
        self
    }

    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Outcome<V, O>> {
        loop {
            let outcome = match &mut self.state {
                State::Start => self.claim(false),
                State::Claiming { call, sent, again } => {
                    let (answer, sent, again) = (ready!(call.poll_answer(cx)), *sent, *again);
                    match answer {
                        Ok(record) => self.answered(record, sent, again),
                        Err(error) => self.claim_failed(error),
                    }
                }
                State::Waiting { .. } => ready!(self.poll_wait(cx)),
                State::Granted { .. } => ready!(self.poll_start(cx)),
                State::Running(running) => {
                    let attempt = held(&mut self.attempt);
                    let on_panic = attempt.engine.settings.panic_verdict;
                    let judged = ready!(running.poll(attempt, on_panic, cx));
                    if let State::Running(running) = self.take_state() {
                        let settle = running.settle(self.take_attempt(), judged.ending);
                        self.state = State::Settling(settle, judged.output.map(Outcome::Ran));
                    }
                    None
                }
                State::Settling(settle, _) => {
                    ready!(settle.poll_inline(cx));
                    let State::Settling(settle, outcome) = self.take_state() else { continue };
                    settle.finish_in_background();
                    Some(outcome.unwrap_or_else(|panic| resume_unwind(panic)))
                }
                State::Over => panic!("polled after completion"),
            };
            if let Some(outcome) = outcome {
                self.state = State::Over;
                self.work = None;
                self.attempt = None;
                return Poll::Ready(outcome);
            }
        }
    }

    fn claim(&mut self, again: bool) -> Option<Outcome<V, O>> {
        let attempt = held(&mut self.attempt);
        attempt.owes = Debt::Release;
        let engine = &attempt.engine;
        let sent = engine.clock().now();
        let call = engine.timed(engine.store().claim(&attempt.claim));
        self.state = State::Claiming { call, sent, again };
        None
    }

    fn answered(&mut self, record: Record<V>, sent: Instant, again: bool) -> Option<Outcome<V, O>> {
        let attempt = held(&mut self.attempt);
        if matches!(record.state(), RecordState::Running) && record.owner() == attempt.claim.token()
        {
            let run = Run { number: record.runs(), rerun: record.is_rerun() };
            let lease = Lease::new(attempt, sent);
            self.state = State::Granted { lease, run, just_confirmed: again };
            self.end_wait();
            return None;
        }
        attempt.owes = Debt::Nothing;
        let mismatch = Fingerprint::conflict(record.fingerprint(), attempt.claim.fingerprint());
        let kind = match record.into_state() {
            RecordState::Released => {
                // An operator cleared our own earlier grant, which retired its token.
                attempt.leave(News::Nothing);
                attempt.claim = attempt.claim.clone().with_token(attempt.engine.new_token());
                return self.wait();
            }
            _ if mismatch => return Some(self.refuse(IdempotencyErrorKind::Mismatch)),
            RecordState::Running => return self.wait(),
            RecordState::Done(value) => {
                attempt.leave(News::Settled);
                self.end_wait();
                held(&mut self.attempt).engine.emit(IdempotencyEvent::Replayed {});
                return Some(Outcome::Replayed(value));
            }
            RecordState::DoneWithoutValue => IdempotencyErrorKind::ResultNotKept,
            RecordState::Abandoned => IdempotencyErrorKind::OutcomeUnknown,
        };
        attempt.leave(News::Settled);
        Some(self.refuse(kind))
    }

    fn claim_failed(&mut self, error: StoreError) -> Option<Outcome<V, O>> {
        let attempt = held(&mut self.attempt);
        attempt.engine.emit(IdempotencyEvent::StoreFailed { error: &error });
        attempt.leave(News::Settled);
        // Neither answer comes with a grant.
        if matches!(error.kind(), StoreErrorKind::Full | StoreErrorKind::Unreadable) {
            attempt.owes = Debt::Nothing;
        }
        // The claim may have been granted. With a spawner, dropping the attempt releases it.
        let release_here =
            attempt.owes == Debt::Release && !attempt.engine.settings.spawner.spawns();
        let refusal = self.refuse_with(IdempotencyError::store(error));
        if !release_here {
            return Some(refusal);
        }
        self.work = None;
        self.state = State::Settling(Settle::unused(self.take_attempt()), Ok(refusal));
        None
    }

    fn wait(&mut self) -> Option<Outcome<V, O>> {
        let Attempt { engine, place, .. } = held(&mut self.attempt);
        let now = engine.clock().now();
        let since = self.wait.as_ref().map_or(now, |wait| wait.since);
        if now >= since + engine.settings.max_wait
            || !engine.gates.join(place, engine.settings.max_waiters)
        {
            return Some(self.refuse(IdempotencyErrorKind::InProgress));
        }
        let pause = self.wait.take().map_or(FIRST_PAUSE, |wait| (wait.pause * 2).min(MAX_PAUSE));
        self.wait = Some(Wait { since, pause });
        self.state = State::Waiting { ask_at: now + pause, sleep: engine.clock().sleep_until(now) };
        held(&mut self.work).stand_by();
        None
    }

    fn poll_wait(&mut self, cx: &mut Context<'_>) -> Poll<Option<Outcome<V, O>>> {
        let State::Waiting { ask_at, sleep } = &mut self.state else { return Poll::Ready(None) };
        let Attempt { engine, claim, place, .. } = held(&mut self.attempt);
        let deadline = held(&mut self.wait).since + engine.settings.max_wait;
        let now = engine.clock().now();
        // The gate goes first: a result that is already there beats the deadline.
        Poll::Ready(match engine.gates.look(place, claim.token(), now, *ask_at, cx.waker()) {
            None => self.claim(false),
            Some(_) if now >= deadline => Some(self.refuse(IdempotencyErrorKind::InProgress)),
            Some(next) => {
                sleep.reset(next.min(deadline));
                ready!(sleep.poll_elapsed(cx));
                None
            }
        })
    }

    fn poll_start(&mut self, cx: &mut Context<'_>) -> Poll<Option<Outcome<V, O>>> {
        let State::Granted { lease, just_confirmed, .. } = &mut self.state else {
            return Poll::Ready(None);
        };
        let attempt = held(&mut self.attempt);
        let failure = match catch_unwind(AssertUnwindSafe(|| held(&mut self.work).poll_ready(cx))) {
            Ok(Poll::Pending) => {
                *just_confirmed = false;
                lease.keep_alive(attempt, cx);
                return Poll::Pending;
            }
            Ok(Poll::Ready(Ok(()))) => {
                // After a long stall the key may be another's, and the work done already.
                let ours = *just_confirmed || lease.is_sure(attempt.engine.clock().now());
                return Poll::Ready(if ours { self.start() } else { self.claim(true) });
            }
            Ok(Poll::Ready(Err(output))) => Ok(Outcome::Ran(output)),
            Err(panic) => Err(panic),
        };
        self.work = None;
        self.state = State::Settling(Settle::new(self.take_attempt(), Ending::Release), failure);
        Poll::Ready(None)
    }

    fn start(&mut self) -> Option<Outcome<V, O>> {
        let State::Granted { lease, run, .. } = self.take_state() else { return None };
        let work = self.work.take().expect("the work starts once");
        let attempt = held(&mut self.attempt);
        attempt.engine.emit(IdempotencyEvent::Started { run: run.number, rerun: run.rerun });
        attempt.owes = Debt::Abandon;
        self.state = match catch_unwind(AssertUnwindSafe(|| work.start(&attempt.claim, run))) {
            Ok(job) => State::Running(Running { job: Box::pin(job), lease }),
            Err(panic) => {
                let ending = Ending::new(attempt.engine.settings.panic_verdict, || None);
                State::Settling(Settle::new(self.take_attempt(), ending), Err(panic))
            }
        };
        None
    }

    fn refuse(&mut self, kind: IdempotencyErrorKind) -> Outcome<V, O> {
        self.refuse_with(IdempotencyError::new(kind))
    }

    fn refuse_with(&mut self, error: IdempotencyError) -> Outcome<V, O> {
        self.end_wait();
        held(&mut self.attempt).engine.emit(IdempotencyEvent::Refused { kind: error.kind() });
        Outcome::Refused(error)
    }

    fn end_wait(&mut self) {
        if let Some(Wait { since, .. }) = self.wait.take() {
            let engine = &held(&mut self.attempt).engine;
            engine.emit(IdempotencyEvent::Waited { duration: engine.clock().now() - since });
        }
    }
}

impl<V: Clone + Send + 'static, W, J, O> Call<V, W, J, O> {
    #[inline]
    fn take_state(&mut self) -> State<V, J, O> {
        std::mem::replace(&mut self.state, State::Over)
    }

    #[inline]
    fn take_attempt(&mut self) -> Attempt<V> {
        self.attempt.take().expect("a call settles once")
    }
}

fn held<T>(part: &mut Option<T>) -> &mut T {
    part.as_mut().expect("a call holds this part in its present state")
}

// Only the job is ever pinned, and it is boxed.
impl<V: Clone + Send + 'static, W, J, O> Unpin for Call<V, W, J, O> {}

impl<V: Clone + Send + 'static, W, J, O> Drop for Call<V, W, J, O> {
    fn drop(&mut self) {
        if !matches!(self.state, State::Running(_) | State::Settling(..)) {
            return;
        }
        match (self.take_state(), self.detach) {
            (State::Running(running), Some(detach)) => detach(running, self.take_attempt()),
            (State::Settling(settle, _), _) => {
                let _ = catch_unwind(AssertUnwindSafe(|| settle.finish_in_background()));
            }
            _ => {}
        }
    }
}
