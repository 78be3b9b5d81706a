use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::LocalBoxFuture;

use super::run_queue::{RunQueue, TaskId};

/// How a task's future ended.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    Completed,
    Panicked,
}

/// The executor's unfinished tasks. No borrow is held while a task is polled or dropped, because
/// either may spawn or cancel.
pub(super) struct Tasks {
    pub(super) queue: Arc<RunQueue>,
    live: RefCell<BTreeMap<TaskId, Entry>>,
    spawned: Cell<TaskId>,
}

struct Entry {
    name: Rc<str>,
    /// Absent while it is being polled.
    future: Option<LocalBoxFuture<'static, Ending>>,
}

impl Tasks {
    pub(super) fn new(queue: Arc<RunQueue>) -> Self {
        Self { queue, live: RefCell::default(), spawned: Cell::new(0) }
    }

    pub(super) fn next_id(&self) -> TaskId {
        self.spawned.replace(self.spawned.get() + 1)
    }

    pub(super) fn insert(
        &self,
        id: TaskId,
        name: Rc<str>,
        future: LocalBoxFuture<'static, Ending>,
    ) {
        if !self.queue.is_closed() {
            self.live.borrow_mut().insert(id, Entry { name, future: Some(future) });
            self.queue.admit(id);
        }
    }

    pub(super) fn remove(&self, id: TaskId) {
        let _entry = self.live.borrow_mut().remove(&id);
    }

    pub(super) fn clear(&self) {
        self.queue.close();
        drop(self.live.take());
    }

    pub(super) fn len(&self) -> usize {
        self.live.borrow().len()
    }

    pub(super) fn name(&self, id: TaskId) -> Option<Rc<str>> {
        self.live.borrow().get(&id).map(|entry| entry.name.clone())
    }

    pub(super) fn names(&self) -> Vec<Rc<str>> {
        self.live.borrow().values().map(|entry| entry.name.clone()).collect()
    }

    /// Polls a task once. `None` means that it has already ended.
    pub(super) fn poll(&self, id: TaskId, cx: &mut Context<'_>) -> Option<Poll<Ending>> {
        let mut future = self.live.borrow_mut().get_mut(&id)?.future.take()?;
        let poll = future.as_mut().poll(cx);
        if poll.is_ready() {
            self.remove(id);
        } else if let Some(entry) = self.live.borrow_mut().get_mut(&id) {
            entry.future = Some(future);
        }
        Some(poll)
    }
}
