//! How work is finished after its caller has left.
//!
//! hyper drops a handler as soon as its client disconnects. If that handler has already charged a
//! card, the outcome is lost. Given a [`Spawner`], the idempotency layers move such work to a
//! task, finish it and record the result. Nothing else in this crate starts a task.
//!
//! ```
//! use tower_steady::spawn::Spawner;
//!
//! let spawner = Spawner::new(|task| smol::spawn(task).detach()).max_tasks(500);
//! // Give clones of it to the layers and serve. Then, before the process ends:
//! smol::block_on(spawner.drained());
//! assert_eq!(spawner.running(), 0);
//! ```

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use crate::util::{Ticket, WaitList, opaque_debug};

const DEFAULT_MAX_TASKS: usize = 10_000;

/// Returns whether the task was started.
type Start = Arc<dyn Fn(Task) -> bool + Send + Sync>;

/// Starts background tasks on your executor, up to a cap. Clones share the count of tasks.
#[derive(Clone)]
#[must_use]
pub struct Spawner {
    start: Option<Start>,
    max_tasks: usize,
    tasks: Arc<Mutex<Tasks>>,
}

#[derive(Default)]
struct Tasks {
    running: usize,
    draining: WaitList<Waker>,
}

impl Spawner {
    /// Starts tasks with `spawn`, which must run each one to its end.
    ///
    /// It is called while a future is being dropped. If it panics, the work is abandoned and the
    /// panic goes no further.
    pub fn new(spawn: impl Fn(Task) + Send + Sync + 'static) -> Self {
        Self::starting_with(Some(Arc::new(move |task| {
            catch_unwind(AssertUnwindSafe(|| spawn(task))).is_ok()
        })))
    }

    /// Starts tasks on the Tokio runtime that is current when the caller leaves. If there is none,
    /// the work is abandoned.
    #[cfg(feature = "tokio")]
    pub fn tokio() -> Self {
        Self::starting_with(Some(Arc::new(|task| {
            tokio::runtime::Handle::try_current().map(|runtime| runtime.spawn(task)).is_ok()
        })))
    }

    /// Starts nothing: work whose caller left is dropped, and its outcome is unknown.
    pub fn none() -> Self {
        Self::starting_with(None)
    }

    fn starting_with(start: Option<Start>) -> Self {
        Self { start, max_tasks: DEFAULT_MAX_TASKS, tasks: Arc::default() }
    }

    /// The most tasks that run at once (default 10,000). Work past that is abandoned.
    pub fn max_tasks(mut self, max: usize) -> Self {
        self.max_tasks = max;
        self
    }

    /// How many tasks are running.
    #[must_use]
    pub fn running(&self) -> usize {
        self.tasks.lock().running
    }

    /// Completes when no task is running. Await it after the server has stopped, so that a
    /// shutdown loses no result.
    pub fn drained(&self) -> Drained {
        Drained { tasks: self.tasks.clone(), ticket: None }
    }

    /// False for [`Spawner::none`].
    pub(crate) fn spawns(&self) -> bool {
        self.start.is_some()
    }

    /// Runs `work` in the background and returns true, or drops it and returns false. A runtime
    /// that shuts down also drops its tasks, so `work` must be safe to drop at any point.
    pub(crate) fn try_spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> bool {
        let Some(start) = &self.start else { return false };
        let Some(slot) = self.reserve() else { return false };
        start(Task(Some((Box::pin(work), slot))))
    }

    fn reserve(&self) -> Option<Slot> {
        let mut tasks = self.tasks.lock();
        (tasks.running < self.max_tasks).then(|| {
            tasks.running += 1;
            Slot(self.tasks.clone())
        })
    }
}

impl fmt::Debug for Spawner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Spawner")
            .field("spawns", &self.spawns())
            .field("max_tasks", &self.max_tasks)
            .field("running", &self.running())
            .finish()
    }
}

/// One task's place under the cap.
struct Slot(Arc<Mutex<Tasks>>);

impl Drop for Slot {
    fn drop(&mut self) {
        let mut wakers = Vec::new();
        {
            let mut tasks = self.0.lock();
            tasks.running -= 1;
            if tasks.running == 0 {
                wakers.extend(std::iter::from_fn(|| tasks.draining.unlink_front().cloned()));
            }
        }
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// Background work for your executor to run. See [`Spawner::new`].
#[must_use = "futures do nothing unless polled"]
pub struct Task(Option<(BoxFuture<'static, ()>, Slot)>);

impl Future for Task {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if let Some((work, _)) = &mut self.0 {
            std::task::ready!(work.as_mut().poll(cx));
            // Some executors keep a finished future, so the slot is freed here.
            self.0 = None;
        }
        Poll::Ready(())
    }
}

opaque_debug!(Task);

/// The future of [`Spawner::drained`].
#[must_use = "futures do nothing unless polled"]
pub struct Drained {
    tasks: Arc<Mutex<Tasks>>,
    ticket: Option<Ticket>,
}

impl Future for Drained {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        let mut tasks = this.tasks.lock();
        if let Some(ticket) = this.ticket.take() {
            tasks.draining.remove(ticket);
        }
        if tasks.running == 0 {
            return Poll::Ready(());
        }
        this.ticket = Some(tasks.draining.push_back(cx.waker().clone()));
        Poll::Pending
    }
}

impl Drop for Drained {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            self.tasks.lock().draining.remove(ticket);
        }
    }
}

opaque_debug!(Drained);
