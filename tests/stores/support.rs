use tower_steady::idempotency::{Claim, Token};
use tower_steady::key::{Key, ToKey};
use tower_steady::rate_limit::{Check, Quota};

pub(crate) fn claim(key: impl ToKey, token: u8) -> Claim {
    Claim::new(key.to_key(), Token::from_bytes([token; 16]))
}

/// One token from a bucket that gets no more during a test.
pub(crate) fn one_of(burst: u64, key: impl ToKey) -> Check {
    Check::new(Key::new(key), Quota::per_day(1).with_burst(burst), 1)
}
