//! AWS's backoff experiment (`aws-samples/aws-arch-backoff-simulator`), rebuilt with the retry
//! layer on virtual time. It prints a table and draws `docs/jitter.svg`.
//!
//! ```text
//! cargo run --release --example jitter
//! ```
//!
//! Clients compete to update one row under an optimistic lock. Each reads the row's version and
//! writes with it, until its write lands.

use std::cell::{Cell, RefCell};
use std::f64::consts::TAU;
use std::fmt::{self, Write};
use std::rc::Rc;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_steady::retry::{Budget, Jitter, RetryLayer, RetryPolicy, Retryable};
use tower_steady::testing::MiniExecutor;
use tower_steady::time::{Clock, Sleep};

const RUNS: u32 = 100;
const MOST_CLIENTS: u32 = 190;
const JITTERS: [(Jitter, &str); 4] = [
    (Jitter::None, "#555555"),
    (Jitter::Equal, "#e69f00"),
    (Jitter::Full, "#0072b2"),
    (Jitter::Decorrelated, "#cc79a7"),
];

struct Conflict;

impl Retryable for Conflict {
    fn is_retryable(&self) -> bool {
        true
    }
}

struct Row {
    clock: Clock,
    network: RefCell<StdRng>,
    version: Cell<u32>,
    writes: Cell<u32>,
}

impl Row {
    async fn update(self: Rc<Self>) -> Result<(), Conflict> {
        self.travel(1).await;
        let read = self.version.get();
        self.travel(2).await;
        self.writes.update(|writes| writes + 1);
        let landed = self.version.get() == read;
        self.version.update(|version| version + u32::from(landed));
        self.travel(1).await;
        if landed { Ok(()) } else { Err(Conflict) }
    }

    /// Each hop takes |Normal(10, 2)| ms, drawn by the Box-Muller method.
    fn travel(&self, hops: u32) -> Sleep {
        let mut rng = self.network.borrow_mut();
        let hop = |_| {
            let (radius, angle) = rng.random::<(f64, f64)>();
            (10.0 + 2.0 * (-2.0 * (1.0 - radius).ln()).sqrt() * (TAU * angle).cos()).abs()
        };
        self.clock.sleep(Duration::from_secs_f64((0..hops).map(hop).sum::<f64>() / 1000.0))
    }
}

/// The means over all runs.
struct Point {
    clients: u32,
    calls: f64,
    seconds: f64,
}

fn measure(jitter: Jitter, clients: u32) -> Point {
    // The original's base is 5 ms, which it doubles before the first retry unless decorrelated.
    let base = Duration::from_millis(if jitter == Jitter::Decorrelated { 5 } else { 10 });
    let policy = RetryPolicy::new()
        .max_attempts(u32::MAX)
        .exponential(base, Duration::from_secs(2))
        .jitter(jitter);
    let mut point = Point { clients, calls: 0.0, seconds: 0.0 };
    for seed in 0..u64::from(RUNS) {
        let executor = MiniExecutor::seeded(seed);
        let network = RefCell::new(StdRng::seed_from_u64(seed));
        let row =
            Rc::new(Row { clock: executor.clock(), network, version: 0.into(), writes: 0.into() });
        let retry =
            RetryLayer::builder(policy.clone()).budget(Budget::unlimited()).clock(executor.clock());
        let service = retry.build().layer(service_fn(Row::update));
        let _tasks: Vec<_> =
            (0..clients).map(|_| executor.spawn(service.clone().oneshot(row.clone()))).collect();
        executor.run();
        assert_eq!(row.version.get(), clients);
        point.calls += f64::from(row.writes.get()) / f64::from(RUNS);
        point.seconds += executor.elapsed().as_secs_f64() / f64::from(RUNS);
    }
    point
}

fn main() -> Result<(), BoxError> {
    println!("{:<14}{:>8}{:>8}{:>10}", "jitter", "clients", "calls", "seconds");
    let lines = JITTERS.map(|(jitter, _)| {
        let points = (10..=MOST_CLIENTS).step_by(10).map(|clients| measure(jitter, clients));
        let name = format!("{jitter:?}");
        let print = |Point { clients, calls, seconds }: &Point| {
            println!("{name:<14}{clients:>8}{calls:>8.0}{seconds:>10.2}")
        };
        points.inspect(print).collect()
    });
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/jitter.svg");
    std::fs::write(path, chart(&lines)?)?;
    println!("wrote {path}");
    Ok(())
}

fn chart(lines: &[Vec<Point>; 4]) -> Result<String, fmt::Error> {
    let mut svg = String::new();
    writeln!(
        svg,
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 900 390' font-family='sans-serif' font-size='13'>"
    )?;
    writeln!(svg, "<rect width='900' height='390' fill='white'/>")?;
    panel(&mut svg, 60, "Write calls (log scale)", lines, |point| point.calls)?;
    panel(&mut svg, 510, "Completion time (seconds, log scale)", lines, |point| point.seconds)?;
    for ((jitter, colour), x) in JITTERS.iter().zip((230..).step_by(115)) {
        writeln!(svg, "<path d='M{x} 370h22' stroke='{colour}' stroke-width='3'/>")?;
        writeln!(svg, "<text x='{}' y='374'>{jitter:?}</text>", x + 28)?;
    }
    Ok(svg + "</svg>\n")
}

/// The vertical axis is logarithmic, since no jitter is far off the others' scale.
fn panel(
    svg: &mut String,
    left: u32,
    title: &str,
    lines: &[Vec<Point>; 4],
    value: fn(&Point) -> f64,
) -> fmt::Result {
    let powers = || lines.iter().flatten().map(|point| value(point).log10());
    let (low, high) =
        (powers().fold(f64::MAX, f64::min).floor(), powers().fold(f64::MIN, f64::max).ceil());
    let x = |clients: u32| left + clients * 360 / 200;
    let y = |power: f64| 300.0 - 260.0 * (power - low) / (high - low);

    writeln!(svg, "<text x='{left}' y='24' font-weight='bold'>{title}</text>")?;
    for power in low as i32..=high as i32 {
        let (y, label) = (y(power.into()), 10_f64.powi(power));
        writeln!(svg, "<path d='M{left} {y:.1}h360' stroke='#dddddd'/>")?;
        writeln!(
            svg,
            "<text x='{}' y='{:.1}' text-anchor='end'>{label}</text>",
            left - 6,
            y + 4.0
        )?;
    }
    for clients in (0..=200).step_by(50) {
        writeln!(svg, "<text x='{}' y='320' text-anchor='middle'>{clients}</text>", x(clients))?;
    }
    writeln!(svg, "<text x='{}' y='340' text-anchor='middle'>Competing clients</text>", x(100))?;
    for (points, (_, colour)) in lines.iter().zip(JITTERS) {
        let place = |point| format!("{:.1}", y(value(point).log10()));
        let path: Vec<_> =
            points.iter().map(|point| format!("{},{}", x(point.clients), place(point))).collect();
        writeln!(
            svg,
            "<polyline points='{}' fill='none' stroke='{colour}' stroke-width='2'/>",
            path.join(" ")
        )?;
    }
    Ok(())
}
