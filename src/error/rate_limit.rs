//! The error of the rate limit layers.
