//! Buckets: what `acquire.lua` is sent, and what its reply means.

use std::time::Duration;

use redis::{Cmd, RedisWrite};
use smallvec::SmallVec;

use super::RedisStore;
use super::connection::Script;
use crate::error::{StoreError, StoreErrorKind};
use crate::rate_limit::{Check, Decision, LimitStore, Outcome};
use crate::store::StoreFuture;

static ACQUIRE: Script = Script::new(include_str!("acquire.lua"));

/// The bytes of the reply for one check.
const ANSWER: usize = 17;

impl LimitStore for RedisStore {
    fn acquire(&self, checks: &[Check]) -> StoreFuture<Decision> {
        let per_call = if self.0.buckets_are_together { checks.len().max(1) } else { 1 };
        let calls: SmallVec<[_; 1]> = checks.chunks(per_call).map(|c| self.prepare(c)).collect();
        let mut connection = self.0.connection.clone();
        StoreFuture::new(async move {
            let mut outcomes = SmallVec::<[Outcome; 2]>::new();
            for (call, terms) in calls {
                let reply: Vec<u8> = connection.run(&ACQUIRE, &call).await?;
                if reply.len() != ANSWER * terms.len() {
                    let problem = "Redis's reply is not that of the script";
                    return Err(StoreError::new(StoreErrorKind::Unavailable, problem));
                }
                let answers = reply.as_chunks().0;
                outcomes.extend(terms.iter().zip(answers).map(|(t, answer)| t.outcome(answer)));
                if !outcomes.iter().all(Outcome::has_room) {
                    break;
                }
            }
            Ok(outcomes.into_iter().collect())
        })
    }
}

impl RedisStore {
    fn prepare(&self, checks: &[Check]) -> (Cmd, SmallVec<[Terms; 2]>) {
        let mut call = ACQUIRE.call(checks.len());
        checks.iter().for_each(|check| self.0.add_bucket_name(&mut call, check.key()));
        let terms: SmallVec<[_; 2]> = checks.iter().map(Terms::of).collect();
        terms.iter().for_each(|terms| call.write_arg(terms.argument().as_flattened()));
        (call, terms)
    }
}

/// A check in the script's units: `tokens` come in each `period` microseconds.
struct Terms {
    tokens: f64,
    period: f64,
    burst: u64,
    cost: u64,
}

impl Terms {
    fn of(check: &Check) -> Self {
        let quota = check.quota();
        let (tokens, period) = (u128::from(quota.tokens()) * 1000, quota.period().as_nanos());
        // In lowest terms the script's products stay small enough to be exact.
        let common = greatest_common_divisor(tokens, period);
        let (tokens, period) = ((tokens / common) as f64, (period / common) as f64);
        Self { tokens, period, burst: quota.burst(), cost: check.cost() }
    }

    fn argument(&self) -> [[u8; 8]; 4] {
        [self.tokens.to_bits(), self.period.to_bits(), self.burst, self.cost].map(u64::to_le_bytes)
    }

    fn outcome(&self, [fits, numbers @ ..]: &[u8; ANSWER]) -> Outcome {
        let numbers = numbers.as_chunks().0;
        let (in_use, progress) = (u64::from_le_bytes(numbers[0]), f64::from_le_bytes(numbers[1]));
        let time_for = |tokens: u64| {
            let owed = (u128::from(tokens) * self.period as u128).saturating_sub(progress as u128);
            let micros = owed.div_ceil(self.tokens as u128);
            Duration::from_micros(micros.try_into().unwrap_or(u64::MAX))
        };
        let remaining = self.burst.saturating_sub(in_use);
        let more_in = time_for(in_use.min(1));
        if *fits == 1 {
            Outcome::fits(remaining, more_in)
        } else if self.cost > self.burst {
            Outcome::never_fits(remaining, more_in)
        } else {
            Outcome::exhausted(remaining, more_in, time_for(self.cost.saturating_sub(remaining)))
        }
    }
}

fn greatest_common_divisor(a: u128, b: u128) -> u128 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
