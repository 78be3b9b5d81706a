use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll};

use super::attempt::Attempt;
use super::lease::Lease;
use super::settle::Settle;
use super::{Ending, Job, Judged};
use crate::event::IdempotencyEvent;
use crate::idempotency::Verdict;

pub(super) type Panic = Box<dyn Any + Send>;

/// Work under way. It is boxed so that it can move to a task when its caller leaves.
pub(super) struct Running<J> {
    pub(super) job: Pin<Box<J>>,
    pub(super) lease: Lease,
}

impl<J> Running<J> {
    pub(super) fn poll<V>(
        &mut self,
        attempt: &mut Attempt<V>,
        on_panic: Verdict,
        cx: &mut Context<'_>,
    ) -> Poll<Judged<V, Result<J::Output, Panic>>>
    where
        V: Clone + Send,
        J: Job<V>,
    {
        match catch_unwind(AssertUnwindSafe(|| self.job.as_mut().poll_job(cx))) {
            Ok(Poll::Pending) => {
                self.lease.keep_alive(attempt, cx);
                Poll::Pending
            }
            Ok(Poll::Ready(Judged { ending, output })) => {
                Poll::Ready(Judged { ending, output: Ok(output) })
            }
            Err(panic) => {
                let verdict = if self.job.has_returned() { Verdict::Unknown } else { on_panic };
                Poll::Ready(Judged { ending: Ending::new(verdict, || None), output: Err(panic) })
            }
        }
    }

    /// The job is dropped first, so that nothing of it is left when the next run starts.
    #[inline]
    pub(super) fn settle<V: Clone + Send>(
        self,
        attempt: Attempt<V>,
        ending: Ending<V>,
    ) -> Settle<V> {
        drop(self.job);
        Settle::new(attempt, ending).after_lost_lease(self.lease.is_lost())
    }

    /// Finishes the work in the background. If that task is refused or dropped, the attempt
    /// reports the work as abandoned.
    pub(super) fn detach<V>(self, attempt: Attempt<V>)
    where
        V: Clone + Send,
        J: Job<V> + Send + 'static,
    {
        let engine = attempt.engine.clone();
        if engine.settings.spawner.try_spawn(Self::finish((self, attempt))) {
            engine.emit(IdempotencyEvent::Detached {});
        }
    }

    /// Takes a pair, whose order of dropping is the job and then the attempt.
    async fn finish<V>(mut orphan: (Self, Attempt<V>))
    where
        V: Clone + Send,
        J: Job<V>,
    {
        let mut limit = orphan.1.engine.clock().sleep_until(orphan.0.lease.stop_at());
        let on_panic = orphan.1.engine.settings.detached_panic_verdict;
        let ending = poll_fn(|cx| match orphan.0.poll(&mut orphan.1, on_panic, cx) {
            Poll::Ready(judged) => Poll::Ready(judged.ending),
            Poll::Pending => limit.poll_overdue(cx).map(|()| Ending::Unknown),
        })
        .await;
        drop(limit);
        orphan.0.settle(orphan.1, ending).finish().await;
    }
}
