//! Durations as people type them.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};

/// Reads `1h30m`, `15S`, `1.5s`, `2 days`, or bare seconds as flock(1) does.
pub fn parse(typed: &str) -> Result<Duration, String> {
    let typed = typed.trim().to_ascii_lowercase();
    let duration = match typed.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => with_units(&typed),
    };
    duration.ok_or_else(|| "expected a duration such as 30s, 1h30m or 0.5 (seconds)".to_owned())
}

fn with_units(typed: &str) -> Option<Duration> {
    let span: Span = typed.parse().ok()?;
    span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn durations_are_read_as_people_type_them() {
        for (typed, ms) in [
            ("1h30m", 5_400_000),
            ("1H 30M", 5_400_000),
            ("15S\r\n", 15_000),
            ("1.5s", 1500),
            ("250ms", 250),
            ("1d", 86_400_000),
            ("10", 10_000),
            (".5", 500),
            ("0", 0),
        ] {
            assert_eq!(parse(typed), Ok(Duration::from_millis(ms)), "{typed}");
        }
    }

    #[test]
    fn what_is_no_duration_is_refused() {
        for typed in ["", "soon", "-1", "-5s", "nan", "inf", "1 month"] {
            assert!(parse(typed).is_err(), "{typed}");
        }
    }

    #[test]
    fn fuzzed_durations_are_refused_or_read_back() {
        fuzz::texts(
            &["1h30m", "1.5s", "2 days", "PT5M", "250ms", "0.5", "1e9"],
            |typed| match parse(typed) {
                Ok(duration) if duration.as_secs() < 1 << 32 => {
                    assert_eq!(parse(&format!("{duration:?}")), Ok(duration));
                }
                Ok(_) => {}
                Err(message) => fuzz::assert_safe_to_show(message),
            },
        );
    }
}
