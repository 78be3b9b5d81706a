use std::ops::Index;

use crate::rate_limit::quota::Rate;

/// How far back a rate is looked for. A limiter with more rates than this lists some twice.
const RECENT: usize = 16;
/// No quota has this rate.
const UNSET: Rate = Rate { tokens: 0, period_nanos: 0 };

/// The rates of one shard's keys. Most keys share a few, so each holds only a number.
#[repr(C)]
pub(super) struct Rates {
    /// Number 0, which is read without leaving the shard's first cache line.
    first: Rate,
    others: Vec<Rate>,
}

#[derive(Clone, Copy)]
pub(super) struct RateNumber(u32);

impl Default for Rates {
    fn default() -> Self {
        Self { first: UNSET, others: Vec::new() }
    }
}

impl Rates {
    pub(super) fn number_of(&mut self, rate: Rate) -> RateNumber {
        if self.first == UNSET || self.first == rate {
            self.first = rate;
            return RateNumber(0);
        }
        let mut recent = (0..self.others.len()).rev().take(RECENT);
        let at = recent.find(|&at| self.others[at] == rate).unwrap_or_else(|| {
            self.others.push(rate);
            self.others.len() - 1
        });
        RateNumber((at + 1).try_into().expect("a shard has far fewer than 2^32 keys"))
    }

    /// Whether it lists so many more rates than `keys` can have that it is worth making anew.
    pub(super) fn has_outgrown(&self, keys: usize) -> bool {
        self.others.len() > keys + keys / 4 + RECENT
    }
}

impl Index<RateNumber> for Rates {
    type Output = Rate;

    #[inline]
    fn index(&self, RateNumber(at): RateNumber) -> &Rate {
        at.checked_sub(1).map_or(&self.first, |at| &self.others[at as usize])
    }
}
