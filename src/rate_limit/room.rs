use crate::util::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A count that never passes its bound, however many threads add to it.
#[derive(Debug)]
#[repr(align(64))] // It is written often, so it shares no cache line with what is only read.
pub(super) struct Room {
    taken: AtomicUsize,
    max: usize,
}

impl Room {
    pub(super) fn new(max: usize) -> Self {
        Self { taken: AtomicUsize::new(0), max }
    }

    /// Takes all of `places`, or none.
    pub(super) fn try_take(&self, places: usize) -> bool {
        let grown = |taken: usize| (places <= self.max - taken).then(|| taken + places);
        places == 0 || self.taken.fetch_update(Relaxed, Relaxed, grown).is_ok()
    }

    pub(super) fn free(&self, places: usize) {
        self.taken.fetch_sub(places, Relaxed);
    }

    pub(super) fn taken(&self) -> usize {
        self.taken.load(Relaxed)
    }

    pub(super) fn has_space_for(&self, places: usize) -> bool {
        places <= self.max - self.taken()
    }
}
