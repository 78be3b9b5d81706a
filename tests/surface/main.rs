//! What holds across the whole public surface: traits, secrecy, logs, metrics and the manual.

#[cfg(any(feature = "metrics", feature = "tracing"))]
mod listeners;
mod manual;
#[cfg(feature = "http")]
mod secrets;
mod traits;
