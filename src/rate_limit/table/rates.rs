use std::ops::Index;

use smallvec::SmallVec;

use crate::rate_limit::quota::Rate;

/// How far back a rate is looked for. A limiter with more rates than this lists some twice.
const RECENT: usize = 16;

/// The rates of one shard's keys. Most keys share a few, so each holds only a number.
#[derive(Default)]
pub(super) struct Rates(SmallVec<[Rate; 2]>);

#[derive(Clone, Copy)]
pub(super) struct RateNumber(u32);

impl Rates {
    pub(super) fn number_of(&mut self, rate: Rate) -> RateNumber {
        let mut recent = (0..self.0.len()).rev().take(RECENT);
        let at = recent.find(|&at| self.0[at] == rate).unwrap_or_else(|| {
            self.0.push(rate);
            self.0.len() - 1
        });
        RateNumber(at.try_into().expect("a shard has far fewer than 2^32 keys"))
    }

    /// Whether it lists enough rates that none of `keys` has to be worth making anew.
    pub(super) fn has_outgrown(&self, keys: usize) -> bool {
        self.0.len() > keys + keys / 4 + RECENT
    }
}

impl Index<RateNumber> for Rates {
    type Output = Rate;

    #[inline]
    fn index(&self, RateNumber(at): RateNumber) -> &Rate {
        &self.0[at as usize]
    }
}
