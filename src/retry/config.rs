//! A policy from a configuration file.

use std::time::Duration;

use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer};

use super::RetryPolicy;
use super::policy::{DEFAULT_BASE_DELAY, DEFAULT_MAX_DELAY};
use crate::error::ConfigError;
use crate::util::duration_text;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a map of retry settings")]
struct Fields {
    max_attempts: Option<Value>,
    base_delay: Option<Value>,
    max_delay: Option<Value>,
    constant_delay: Option<Value>,
    delays: Option<Value>,
    jitter: Option<Value>,
    max_elapsed: Option<Value>,
    max_server_delay: Option<Value>,
}

/// Takes any value, because a format's own type errors do not always name the field.
#[derive(Deserialize)]
#[serde(untagged)]
enum Value {
    Text(String),
    Number(f64),
    Flag(bool),
    List(Vec<Value>),
    Other(IgnoredAny),
}

impl Value {
    fn into_text(self, field: &'static str) -> Result<String, ConfigError> {
        match self {
            Self::Text(text) => Ok(text),
            Self::Number(number) => Ok(number.to_string()),
            Self::Flag(flag) => Ok(flag.to_string()),
            Self::List(_) | Self::Other(_) => Err(ConfigError::new(field, "expected one value")),
        }
    }

    fn into_duration(self, field: &'static str) -> Result<Duration, ConfigError> {
        let text = self.into_text(field)?;
        duration_text::parse(&text).map_err(|cause| {
            ConfigError::new(field, format!("{text:?} is not a duration like \"250ms\": {cause}"))
        })
    }

    fn into_attempts(self) -> Result<u32, ConfigError> {
        let text = self.into_text("max_attempts")?;
        text.trim().parse().ok().filter(|&attempts| attempts > 0).ok_or_else(|| {
            let problem = format!("{text:?} is not a whole number from 1 to {}", u32::MAX);
            ConfigError::new("max_attempts", problem)
        })
    }

    fn into_delays(self) -> Result<Vec<Duration>, ConfigError> {
        match self {
            Self::List(delays) if !delays.is_empty() => {
                delays.into_iter().map(|delay| delay.into_duration("delays")).collect()
            }
            _ => Err(ConfigError::new("delays", "expected a list of one or more durations")),
        }
    }
}

impl Fields {
    fn into_policy(self) -> Result<RetryPolicy, ConfigError> {
        let duration =
            |value: Option<Value>, field| value.map(|v| v.into_duration(field)).transpose();
        let base = duration(self.base_delay, "base_delay")?;
        let cap = duration(self.max_delay, "max_delay")?;
        let constant = duration(self.constant_delay, "constant_delay")?;
        let delays = self.delays.map(Value::into_delays).transpose()?;

        let mut policy = match (base.or(cap), constant, delays) {
            (_, None, None) => exponential(base, cap.unwrap_or(DEFAULT_MAX_DELAY))?,
            (None, Some(delay), None) => RetryPolicy::new().constant(delay),
            (None, None, Some(delays)) => RetryPolicy::new().delays(delays),
            _ => {
                let problem = "choose one of base_delay with max_delay, constant_delay and delays";
                return Err(ConfigError::new("backoff", problem));
            }
        };
        if let Some(attempts) = self.max_attempts {
            policy.max_attempts = attempts.into_attempts()?;
        }
        if let Some(jitter) = self.jitter {
            policy.jitter = jitter.into_text("jitter")?.parse()?;
        }
        if let Some(limit) = duration(self.max_server_delay, "max_server_delay")? {
            policy.max_server_delay = limit;
        }
        policy.max_elapsed = duration(self.max_elapsed, "max_elapsed")?;
        Ok(policy)
    }
}

fn exponential(base: Option<Duration>, cap: Duration) -> Result<RetryPolicy, ConfigError> {
    match base {
        Some(base) if base > cap => Err(ConfigError::new(
            "base_delay",
            format!("{base:?} is longer than max_delay, which is {cap:?}"),
        )),
        _ => Ok(RetryPolicy::new().exponential(base.unwrap_or(DEFAULT_BASE_DELAY), cap)),
    }
}

impl<'de> Deserialize<'de> for RetryPolicy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Fields::deserialize(deserializer)?.into_policy().map_err(D::Error::custom)
    }
}
