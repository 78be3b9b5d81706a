use std::task::Waker;

use slab::Slab;

use super::work::Finished;

/// Where a flight keeps what belongs to each of its members.
pub(super) struct Seats<T> {
    /// Apart from the others, so that a flight which nobody joins allocates no table.
    first: Seat<T>,
    joined: Slab<Seat<T>>,
    /// Where the search for a joiner to wake begins.
    cursor: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SeatId {
    First,
    Joined(usize),
}

pub(super) struct Seat<T> {
    pub(super) waker: Option<Waker>,
    /// This member's own work, if another member drove it to its end. Boxed to keep a crowd's
    /// seats small.
    pub(super) finished: Option<Box<Finished<T>>>,
}

impl<T> Seat<T> {
    const EMPTY: Self = Self { waker: None, finished: None };
}

impl<T> Seats<T> {
    pub(super) fn new() -> Self {
        Self { first: Seat::EMPTY, joined: Slab::new(), cursor: 0 }
    }

    #[inline]
    pub(super) fn add(&mut self, waker: Option<Waker>) -> SeatId {
        SeatId::Joined(self.joined.insert(Seat { waker, finished: None }))
    }

    #[inline]
    pub(super) fn get(&mut self, id: SeatId) -> &mut Seat<T> {
        match id {
            SeatId::First => &mut self.first,
            SeatId::Joined(index) => &mut self.joined[index],
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, id: SeatId) -> Seat<T> {
        match id {
            SeatId::First => std::mem::replace(&mut self.first, Seat::EMPTY),
            SeatId::Joined(index) => self.joined.remove(index),
        }
    }

    /// Notes a joiner that is known to be polled.
    pub(super) fn prefer(&mut self, id: SeatId) {
        if let SeatId::Joined(index) = id {
            self.cursor = index;
        }
    }

    /// The waker of the preferred joiner or, if that one has left, of the next.
    pub(super) fn take_one_waker(&mut self) -> Option<Waker> {
        let mut onwards = (self.cursor..self.joined.capacity()).chain(0..self.cursor);
        self.cursor = onwards.find(|&index| self.joined.contains(index))?;
        self.joined[self.cursor].waker.take()
    }

    pub(super) fn take_wakers(&mut self) -> impl Iterator<Item = Waker> {
        let joined = self.joined.iter_mut().map(|(_, seat)| seat);
        std::iter::once(&mut self.first).chain(joined).filter_map(|seat| seat.waker.take())
    }
}
