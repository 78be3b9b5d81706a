//! Ours and a peer on the same work, in one run.
//!
//! `cargo bench --bench peers` prints every row; `cargo bench --bench peers -- keyed wait` prints
//! those whose names contain one of the words. The ratio is the peer's time over ours.

mod harness;
#[cfg(feature = "http")]
mod http_limit;
mod limits;
mod waiting;

use harness::Row;

const GROUPS: &[&[Row]] = &[
    limits::ROWS,
    #[cfg(feature = "http")]
    http_limit::ROWS,
    waiting::ROWS,
];

fn main() {
    harness::run(GROUPS);
}
