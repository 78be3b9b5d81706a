//! A line of waiters for each key that has some.

use std::sync::Arc;
use std::task::Waker;

use hashbrown::HashTable;

use super::Limiter;
use crate::error::RateLimitError;
use crate::rate_limit::Quota;
use crate::rate_limit::level::{Grant, Level};
use crate::rate_limit::queue::{Line, Queue, Tokens, Turn, WaitLimits, Wakers};
use crate::rate_limit::table::{Evictions, Id, Table};
use crate::time::{Clock, Instant};
use crate::util::Sharded;

/// A shard of these is locked before one of the table, never after.
pub(super) type Lines = Sharded<HashTable<(Id, Box<Line>)>>;

#[derive(Clone)]
pub(super) struct KeyQueue {
    pub(super) limiter: Arc<Limiter>,
    pub(super) id: Id,
    pub(super) quota: Quota,
}

impl Queue for KeyQueue {
    fn with_line<T>(&self, step: impl FnOnce(&mut Line, &mut Turn<'_>) -> T) -> T {
        let (id, limiter) = (self.id, &*self.limiter);
        let mut tokens = KeyTokens { table: &limiter.table, id, evictions: Evictions::default() };
        let mut wakers = Wakers::new();
        let now = self.clock().now();
        let run = |line: &mut Line| {
            let now = line.advance_to(now);
            step(line, &mut Turn { tokens: &mut tokens, now, wakers: &mut wakers })
        };

        let mut lines = limiter.lines.lock(id.hash());
        let result = match lines.find_entry(id.hash(), |(other, _)| *other == id) {
            Ok(mut entry) => {
                let result = run(&mut entry.get_mut().1);
                if !entry.get().1.has_tickets() {
                    entry.remove();
                }
                result
            }
            Err(_) => {
                let mut line = Line::new(self.quota);
                let result = run(&mut line);
                if line.has_tickets() {
                    lines.insert_unique(id.hash(), (id, Box::new(line)), |(id, _)| id.hash());
                }
                result
            }
        };
        drop(lines);

        wakers.into_iter().for_each(Waker::wake);
        tokens.evictions.report(limiter.hooks());
        result
    }

    fn limits(&self) -> &WaitLimits {
        &self.limiter.wait_limits
    }

    fn clock(&self) -> &Clock {
        &self.limiter.hooks().clock
    }
}

struct KeyTokens<'a> {
    table: &'a Table,
    id: Id,
    evictions: Evictions,
}

impl Tokens for KeyTokens<'_> {
    fn take(&mut self, quota: Quota, cost: u64, now: Instant) -> Result<(), RateLimitError> {
        self.table.take(self.id, quota, cost, now, &mut self.evictions)?.verdict(cost)
    }

    fn level(&mut self, quota: Quota, now: Instant) -> Level {
        self.table.level(self.id, quota, now)
    }

    fn give_back(&mut self, grant: Grant, now: Instant) {
        self.table.give_back(self.id, grant, now);
    }
}
