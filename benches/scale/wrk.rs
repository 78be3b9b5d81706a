//! Load from `wrk`, on one thread.

use std::io::Write;
use std::process::Command;

use tower::BoxError;

/// wrk calls `done` at the end of a run.
const REPORT: &str = "
function done(run, latency)
  local e = run.errors
  print('figures', run.requests, run.duration, e.status,
        e.connect + e.read + e.write + e.timeout, latency:percentile(99))
end
";

pub(crate) struct Load<'a> {
    pub(crate) url: &'a str,
    pub(crate) connections: u32,
    pub(crate) seconds: u64,
    /// Lua that makes the requests. With none, they are plain GETs.
    pub(crate) script: &'a str,
}

pub(crate) struct Figures {
    pub(crate) per_second: f64,
    /// The share of answers with a status of 400 or above.
    pub(crate) refused: f64,
    pub(crate) p99_micros: f64,
}

pub(crate) fn require() -> Result<(), BoxError> {
    match Command::new("wrk").arg("--version").output() {
        Ok(_) => Ok(()),
        Err(error) => Err(format!(
            "cannot run wrk ({error}); install it with `apt install wrk` or `brew install wrk`"
        )
        .into()),
    }
}

impl Load<'_> {
    pub(crate) fn run(&self) -> Result<Figures, BoxError> {
        let Self { url, connections, seconds, script } = self;
        let mut file = tempfile::NamedTempFile::new()?;
        write!(file, "{script}{REPORT}")?;
        let output = Command::new("wrk")
            .args(["-t1", &format!("-c{connections}"), &format!("-d{seconds}s"), "-s"])
            .arg(file.path())
            .arg(url)
            .output()?;
        let text = String::from_utf8([output.stderr, output.stdout].concat())?;
        let figures = text.split_once("figures").map_or("", |(_, figures)| figures);
        let figures: Vec<f64> = figures.split_whitespace().flat_map(str::parse).collect();
        let [requests, micros, refused, 0.0, p99_micros] = figures[..] else {
            return Err(format!("wrk failed, or lost connections:\n{text}").into());
        };
        Ok(Figures { per_second: requests / micros * 1e6, refused: refused / requests, p99_micros })
    }
}
