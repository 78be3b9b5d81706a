use tower::{Layer, ServiceExt, service_fn};
use tower_steady::event::{self, Event};
use tower_steady::rate_limit::{MemoryStore, Quota, RateLimitLayer};
use tower_steady::testing::{FaultyStore, MiniExecutor, StoreFault};

/// Each of 50 users is admitted and then refused. Last, the store fails once.
fn run_a_limiter(listener: fn(&Event<'_>)) {
    let executor = MiniExecutor::new();
    let memory = MemoryStore::builder().clock(executor.clock()).build();
    let store = FaultyStore::new(memory, executor.clock(), executor.spawner());
    let layer = RateLimitLayer::builder()
        .rule("user", |user: &u32| Some(*user), Quota::per_minute(1))
        .store(store.clone())
        .name("api\nforged line")
        .clock(executor.clock())
        .on_event(listener);
    let service = layer.build().layer(service_fn(async |_| std::io::Result::Ok(())));
    let is_admitted = |user| executor.block_on(service.clone().oneshot(user)).is_ok();
    assert!((0..50).all(|user| is_admitted(user) && !is_admitted(user)));
    store.inject(StoreFault::Fail);
    assert!(is_admitted(50));
}

#[cfg(feature = "metrics")]
#[test]
fn metrics_have_one_series_however_many_keys_there_are() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || run_a_limiter(event::to_metrics));
    let page = recorder.handle().render().replace(r#"layer="api\nforged line","#, "");

    let mut counters: Vec<_> =
        page.lines().filter_map(|line| line.strip_prefix("tower_steady_events_total")).collect();
    counters.sort_unstable();
    assert_eq!(
        counters,
        [
            r#"{event="fell_back",reason="",rule=""} 1"#,
            r#"{event="refused",reason="exhausted",rule="user"} 50"#,
            r#"{event="store_failed",reason="unavailable",rule=""} 1"#,
        ]
    );
    let waits = r#"tower_steady_event_duration_seconds_sum{event="refused",reason="exhausted",rule="user"} 3000"#;
    assert!(page.contains(waits), "{page}");
}

#[cfg(feature = "tracing")]
#[test]
fn tracing_gets_one_line_for_each_event_at_its_level() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::DEBUG)
        .with_ansi(false)
        .without_time()
        .with_writer(file.reopen().unwrap());
    tracing::subscriber::with_default(subscriber.finish(), || run_a_limiter(event::to_tracing));

    let log = std::fs::read_to_string(file).unwrap();
    let lines: Vec<_> = log.lines().map(str::trim).collect();
    assert_eq!(lines.len(), 50 + 2, "{log}");
    assert_eq!(
        lines[0],
        r#"DEBUG tower_steady: refused layer="api\nforged line" reason="exhausted" rule="user" duration=60s"#
    );
    let failure = r#"WARN tower_steady: store_failed layer="api\nforged line" reason="unavailable" error="the store is unavailable: "#;
    assert!(lines[50].starts_with(failure), "{}", lines[50]);
}
