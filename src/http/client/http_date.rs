//! HTTP's three date forms and RFC 3339, in any case and spacing.
//!
//! `httpdate` takes only the exact forms with the right weekday. A date that we fail to read would
//! bring a client back too early, so the fields are picked out here and checked by `humantime`.

use std::time::{SystemTime, UNIX_EPOCH};

const MONTHS: [&str; 12] =
    ["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"];
const SECONDS_PER_YEAR: u64 = 31_556_952;

/// `now` decides the century of a two-digit year.
pub(super) fn parse(text: &str, now: SystemTime) -> Option<SystemTime> {
    let text = text.trim().trim_matches('"').to_ascii_uppercase();
    let rfc_3339 = http_to_rfc_3339(&text, now).unwrap_or(text);
    humantime::parse_rfc3339(&rfc_3339).ok()
}

fn http_to_rfc_3339(text: &str, now: SystemTime) -> Option<String> {
    let words: Vec<_> = text.split([' ', '\t', ',', '-']).filter(|word| !word.is_empty()).collect();
    let ([_, day, month, year, time, "GMT" | "UTC" | "+0000"] | [_, month, day, time, year]) =
        words[..]
    else {
        return None;
    };
    let month = MONTHS.iter().position(|name| *name == month)? + 1;
    let year = match (year.len(), u64::from(year.parse::<u16>().ok()?)) {
        // The latest year with these digits that is at most 50 years ahead.
        (2, digits) => {
            let latest =
                1970 + now.duration_since(UNIX_EPOCH).ok()?.as_secs() / SECONDS_PER_YEAR + 50;
            latest - (latest - digits) % 100
        }
        (_, year) => year,
    };
    Some(format!("{year:04}-{month:02}-{day:0>2}T{time}Z"))
}
