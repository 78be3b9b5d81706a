use metrics::Label;

use super::Event;

/// A listener that counts each event through the `metrics` 0.25 recorder.
///
/// | Metric | Type | Holds |
/// |---|---|---|
/// | `tower_steady_events_total` | counter | every event |
/// | `tower_steady_event_duration_seconds` | histogram | the wait or delay of events that have one |
///
/// Both have the labels `layer`, `event`, `reason` and `rule`, the last two empty where they do
/// not apply. Their values come from your configuration or a fixed set, never from a request.
///
/// ```
/// use std::time::Duration;
/// use tower_steady::{event, timeout::TimeoutLayer};
///
/// let layer = TimeoutLayer::builder(Duration::from_secs(5)).on_event(event::to_metrics).build();
/// ```
pub fn to_metrics(event: &Event<'_>) {
    let summary = event.summary();
    let labels = vec![
        Label::new("layer", event.name().to_owned()),
        Label::new("event", summary.label),
        Label::new("reason", summary.reason.unwrap_or_default()),
        Label::new("rule", summary.rule.unwrap_or_default().to_owned()),
    ];
    if let Some(duration) = summary.duration {
        metrics::histogram!("tower_steady_event_duration_seconds", labels.clone()).record(duration);
    }
    metrics::counter!("tower_steady_events_total", labels).increment(1);
}
