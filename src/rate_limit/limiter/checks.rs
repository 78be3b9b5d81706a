use std::ops::Deref;

use smallvec::SmallVec;

use crate::error::RateLimitError;
use crate::key::Key;
use crate::rate_limit::level::Level;
use crate::rate_limit::table::Id;
use crate::rate_limit::{Check, Quota};

/// The checks of one request: one for each rule that applies to it.
///
/// A lone rule in memory is decided as it is added, and listed only if its outcome is wanted.
#[derive(Default)]
pub(crate) struct Checks {
    pub(super) list: SmallVec<[Check; 4]>,
    /// That of a lone rule.
    pub(super) refusal: Option<RateLimitError>,
}

impl Checks {
    pub(super) fn add(
        &mut self,
        key: Option<Key>,
        rule: usize,
        id: Id,
        quota: Quota,
        cost: u64,
    ) -> &mut Check {
        let mut check = Check::new(key.unwrap_or_else(|| Key::new(())), quota, cost);
        (check.rule, check.id) = (rule, id);
        let at = self.list.len();
        self.list.push(check);
        &mut self.list[at]
    }
}

impl Deref for Checks {
    type Target = [Check];

    #[inline]
    fn deref(&self) -> &[Check] {
        &self.list
    }
}

/// Which checks are given their outcomes, which in memory cost a few divisions.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "http"), expect(dead_code))]
pub(crate) enum Outcomes {
    None,
    /// Those that would not fit a second time.
    Tight,
    All,
}

impl Outcomes {
    #[inline]
    pub(super) fn include(self, level: Level, cost: u64) -> bool {
        match self {
            Self::None => false,
            Self::Tight => !cost.checked_mul(2).is_some_and(|twice| level.fits(twice)),
            Self::All => true,
        }
    }
}
