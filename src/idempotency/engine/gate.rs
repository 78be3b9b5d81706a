//! Where the calls of one process wait for a key.
//!
//! A gate decides only *when* a waiter asks the store again; the store alone decides who runs. So
//! a gate can be named by the hash of its key: a collision delays a waiter and does nothing worse.
//!
//! One call at a time has the *turn*: the owner of the key if it is local, or else the one waiter
//! that polls the store. A turn ends by itself, so a holder that is no longer polled blocks nobody.

use std::task::Waker;
use std::time::Duration;

use hashbrown::HashTable;

use crate::idempotency::Token;
use crate::key::Key;
use crate::time::{Clock, Instant};
use crate::util::{Sharded, Ticket, WaitList};

/// How late a waiter may be for its turn before another takes it.
const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Gates(Sharded<HashTable<Gate>>);

#[derive(Default)]
struct Gate {
    hash: u64,
    turn: Option<Turn>,
    line: WaitList<Waiter>,
    /// Tickets handed out, in line or not.
    seats: usize,
    /// Whether every waiter looks again within [`GRACE`], so that waking one of them is enough.
    alert: bool,
    /// The key was freed, and no waiter has been sent to claim it yet.
    vacant: bool,
    /// How often there has been an answer for every waiter.
    settlements: u64,
}

#[derive(Clone, Copy)]
struct Turn {
    holder: Token,
    until: Instant,
}

struct Waiter {
    waker: Option<Waker>,
    settlements_seen: u64,
}

/// One call's standing at the gate of its key.
#[derive(Default)]
pub(super) struct Place {
    hash: u64,
    ticket: Option<Ticket>,
    /// Whether there is anything to give up on leaving.
    present: bool,
}

/// What a call that leaves knows about the record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum News {
    Nothing,
    /// One waiter can take over.
    Freed,
    /// There is an answer for every waiter.
    Settled,
}

impl Gates {
    pub(super) fn new(clock: &Clock) -> Self {
        Self(Sharded::new(16, clock, HashTable::new))
    }

    pub(super) fn place(&self, key: &Key) -> Place {
        Place { hash: self.0.hash(key), ticket: None, present: false }
    }

    /// Takes a seat, unless `max` are taken.
    pub(super) fn join(&self, place: &mut Place, max: usize) -> bool {
        self.with_gate(place.hash, |gate| {
            if place.ticket.is_none() && gate.seats < max {
                gate.seats += 1;
                let waiter = Waiter { waker: None, settlements_seen: gate.settlements };
                place.ticket = Some(gate.line.push_back(waiter));
                place.present = true;
            }
        });
        place.ticket.is_some()
    }

    /// When a seated waiter should look again, or `None` if it should ask the store now.
    /// `ask_at` is when it would ask if the turn were its own.
    pub(super) fn look(
        &self,
        place: &mut Place,
        me: Token,
        now: Instant,
        ask_at: Instant,
        waker: &Waker,
    ) -> Option<Instant> {
        let mut waker = Some(waker.clone());
        self.with_gate(place.hash, |gate| {
            let mut ticket = place.ticket.take().expect("a waiter has joined");
            if !gate.line.is_in_line(&ticket) {
                let waiter = gate.line.remove(ticket);
                ticket = gate.line.push_back(waiter);
            }
            let waiter = gate.line.get_mut(place.ticket.insert(ticket));
            std::mem::swap(&mut waiter.waker, &mut waker);
            let seen = std::mem::replace(&mut waiter.settlements_seen, gate.settlements);
            let must_ask = std::mem::take(&mut gate.vacant) || seen != gate.settlements;

            let next = match gate.turn {
                Some(turn) if turn.holder != me && now < turn.until => turn.until,
                _ => {
                    gate.turn = Some(Turn { holder: me, until: now.max(ask_at) + GRACE });
                    ask_at
                }
            };
            (!must_ask && now < next).then(|| if gate.alert { next.min(now + GRACE) } else { next })
        })
    }

    /// Tells the waiters that the key has a local owner, which will wake them.
    pub(super) fn lead(&self, place: &mut Place, me: Token, until: Instant) {
        place.present = true;
        let _seat = self.with_gate(place.hash, |gate| {
            gate.turn = Some(Turn { holder: me, until });
            gate.unseat(place)
        });
    }

    /// Gives up the seat and the turn, if this call has either.
    pub(super) fn leave(&self, place: &mut Place, me: Token, news: News) {
        if std::mem::take(&mut place.present) {
            self.announce(place, me, news);
        }
    }

    /// Ends the turn of `holder` and passes on the news.
    pub(super) fn announce(&self, place: &mut Place, holder: Token, news: News) {
        let (_seat, wakers) = self.with_gate(place.hash, |gate| {
            gate.turn.take_if(|turn| turn.holder == holder);
            (gate.unseat(place), gate.rouse(news))
        });
        wakers.into_iter().for_each(Waker::wake);
    }

    pub(super) fn waiters(&self) -> usize {
        self.0.each().map(|shard| shard.iter().map(|gate| gate.seats).sum::<usize>()).sum()
    }

    pub(super) fn keys(&self) -> usize {
        self.0.each().map(|shard| shard.len()).sum()
    }

    /// A gate exists only while someone has its turn or a seat.
    fn with_gate<T>(&self, hash: u64, step: impl FnOnce(&mut Gate) -> T) -> T {
        let mut shard = self.0.lock(hash);
        let mut entry = shard
            .entry(hash, |gate| gate.hash == hash, |gate| gate.hash)
            .or_insert_with(|| Gate { hash, ..Gate::default() });
        let gate = entry.get_mut();
        let result = step(gate);
        if gate.turn.is_none() && gate.seats == 0 {
            entry.remove();
        }
        result
    }
}

impl Gate {
    /// Returns the waiter, so that its waker is dropped outside the lock.
    fn unseat(&mut self, place: &mut Place) -> Option<Waiter> {
        let ticket = place.ticket.take()?;
        self.seats -= 1;
        Some(self.line.remove(ticket))
    }

    /// The waiters to wake.
    ///
    /// An empty turn needs one heir. But the heir may never be polled, and the others may be
    /// asleep for a whole lease, so the first hand-over wakes them all to shorten their sleeps.
    fn rouse(&mut self, news: News) -> Vec<Waker> {
        self.vacant |= news == News::Freed;
        self.settlements += u64::from(news == News::Settled);
        let count = match news {
            News::Settled => self.line.len(),
            News::Nothing if self.turn.is_some() => 0,
            _ if std::mem::replace(&mut self.alert, true) => 1,
            _ => self.line.len(),
        };
        (0..count).filter_map(|_| self.line.unlink_front()?.waker.take()).collect()
    }
}
