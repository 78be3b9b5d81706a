use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;

use parking_lot::Mutex;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::spawn::Task;

/// Never reused, so a stale waker cannot wake a later task.
pub(super) type TaskId = u64;

pub(super) enum Runnable {
    Woken(Arc<TaskWaker>),
    /// From the executor's `Spawner`, which may be called on any thread.
    Detached(Task),
}

/// What is ready to be polled. This is the part of the executor that other threads can reach.
pub(super) struct RunQueue(Mutex<State>);

struct State {
    ready: VecDeque<Runnable>,
    shuffle: Option<Xoshiro256PlusPlus>,
    wakes: u64,
    closed: bool,
}

impl RunQueue {
    /// First in, first out, or in the random order of `seed`.
    pub(super) fn new(seed: Option<u64>) -> Arc<Self> {
        // Inverted, so that the order of tasks does not echo the clock's random numbers.
        let shuffle = seed.map(|seed| Xoshiro256PlusPlus::seed_from_u64(!seed));
        Arc::new(Self(Mutex::new(State {
            ready: VecDeque::new(),
            shuffle,
            wakes: 0,
            closed: false,
        })))
    }

    pub(super) fn push(&self, runnable: Runnable) {
        let mut state = self.0.lock();
        if !state.closed {
            state.ready.push_back(runnable);
        }
    }

    pub(super) fn pop(&self) -> Option<Runnable> {
        let State { ready, shuffle, .. } = &mut *self.0.lock();
        match shuffle {
            Some(rng) if ready.len() > 1 => {
                ready.swap_remove_back(rng.random_range(0..ready.len()))
            }
            _ => ready.pop_front(),
        }
    }

    pub(super) fn detached_waiting(&self) -> usize {
        self.0.lock().ready.iter().filter(|ready| matches!(ready, Runnable::Detached(_))).count()
    }

    pub(super) fn wakes(&self) -> u64 {
        self.0.lock().wakes
    }

    pub(super) fn is_closed(&self) -> bool {
        self.0.lock().closed
    }

    /// Drops what is queued, and from now on whatever is pushed.
    pub(super) fn close(&self) {
        let mut state = self.0.lock();
        state.closed = true;
        let _queued = std::mem::take(&mut state.ready);
        drop(state);
    }

    /// The waker of a new task, which is queued for its first poll.
    pub(super) fn admit(self: &Arc<Self>, id: TaskId) -> Arc<TaskWaker> {
        let waker = Arc::new(TaskWaker { id, queued: AtomicBool::new(true), queue: self.clone() });
        self.push(Runnable::Woken(waker.clone()));
        waker
    }
}

pub(super) struct TaskWaker {
    pub(super) id: TaskId,
    queued: AtomicBool,
    queue: Arc<RunQueue>,
}

impl TaskWaker {
    /// Called just before a poll, so that a wake during the poll queues the task again.
    pub(super) fn dequeue(&self) {
        self.queued.swap(false, Ordering::AcqRel);
    }
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.queue.0.lock().wakes += 1;
        if !self.queued.swap(true, Ordering::AcqRel) {
            self.queue.push(Runnable::Woken(self.clone()));
        }
    }
}
