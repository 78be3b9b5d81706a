//! Durations as people write them in configuration.

use std::time::Duration;

/// Reads "250ms", "2m", "1.5 Seconds" or "1h 30m". Case is ignored, so "M" is minutes too.
pub(crate) fn parse(text: &str) -> Result<Duration, humantime::DurationError> {
    humantime::parse_duration(&text.to_lowercase())
}
