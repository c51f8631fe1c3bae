//! Measured figures, as a table and as a plot.

use std::fmt::{self, Write};
use std::time::Instant;

/// Repeated measurements of one thing.
#[derive(Clone, Debug, Default)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    /// How long `work` takes, `times` times over.
    pub async fn millis_of(times: usize, work: impl AsyncFn()) -> Self {
        let mut samples = Self::default();
        for _ in 0..times {
            let started = Instant::now();
            work().await;
            samples.0.push(started.elapsed().as_secs_f64() * 1000.0);
        }
        samples
    }

    pub fn quantile(&self, part: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted
            .get(((sorted.len().max(1) - 1) as f64 * part).round() as usize)
            .copied()
            .unwrap_or(f64::NAN)
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }
}

impl fmt::Display for Samples {
    /// The median, with the least and the greatest.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, least, greatest] = [0.5, 0.0, 1.0].map(|part| rounded(self.quantile(part)));
        match self.0.len() {
            0 | 1 => f.write_str(&median),
            _ => write!(f, "{median} ({least}–{greatest})"),
        }
    }
}

/// Three significant digits, or all those before the point.
fn rounded(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).max(0.0) };
    format!("{value:.*}", decimals as usize)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Better {
    Higher,
    Lower,
}

#[derive(Clone, Copy, Debug)]
pub enum Target {
    None,
    /// At least this many times as good as the peer.
    TimesPeer(f64),
    /// This figure or better.
    Figure(f64),
}

pub struct Row {
    /// What was measured, with its unit.
    pub measure: String,
    pub backend: String,
    pub better: Better,
    pub dlock: Samples,
    pub peer: Option<(String, Samples)>,
    pub target: Target,
}

impl Row {
    pub fn new(measure: &str, backend: &str, better: Better, dlock: Samples) -> Self {
        Self {
            measure: measure.into(),
            backend: backend.into(),
            better,
            dlock,
            peer: None,
            target: Target::None,
        }
    }

    pub fn against(self, peer: &str, samples: Samples) -> Self {
        Self { peer: Some((peer.into(), samples)), ..self }
    }

    pub fn aiming_at(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// How many times as good as `other` dlock is.
    fn times(&self, other: f64) -> f64 {
        match self.better {
            Better::Higher => self.dlock.median() / other,
            Better::Lower => other / self.dlock.median(),
        }
    }

    fn times_peer(&self) -> Option<f64> {
        self.peer.as_ref().map(|(_, samples)| self.times(samples.median()))
    }

    /// The least and the greatest of that ratio, in turns that dlock and the peer took one after
    /// the other.
    fn spread(&self) -> Option<(f64, f64)> {
        let (_, peer) =
            self.peer.as_ref().filter(|(_, peer)| peer.0.len() == self.dlock.0.len())?;
        let ratios = self.dlock.0.iter().zip(&peer.0).map(|(dlock, peer)| match self.better {
            Better::Higher => dlock / peer,
            Better::Lower => peer / dlock,
        });
        let ratios = Samples(ratios.collect());
        (ratios.0.len() > 1).then(|| (ratios.quantile(0.0), ratios.quantile(1.0)))
    }

    fn is_met(&self) -> Option<bool> {
        match self.target {
            Target::None => None,
            Target::TimesPeer(times) => Some(self.times_peer()? >= times),
            Target::Figure(figure) => {
                Some(self.dlock.median() == figure || self.times(figure) >= 1.0)
            }
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peer = self
            .peer
            .as_ref()
            .map_or_else(String::new, |(name, samples)| format!("{name}: {samples}"));
        let times =
            self.times_peer().map_or_else(String::new, |times| format!("{}×", rounded(times)));
        let spread =
            self.spread().map(|(least, most)| format!(" ({}–{})", rounded(least), rounded(most)));
        let times = times + &spread.unwrap_or_default();
        let verdict = if self.is_met() == Some(true) { "met" } else { "**missed**" };
        let target = match (self.target, self.better) {
            (Target::None, _) => String::new(),
            (Target::TimesPeer(times), _) => format!("{times:.2}×: {verdict}").replace(".00", ""),
            (Target::Figure(figure), Better::Higher) => format!("≥ {figure}: {verdict}"),
            (Target::Figure(figure), Better::Lower) => format!("≤ {figure}: {verdict}"),
        };
        write!(f, "| {} | {} | {peer} | {times} | {target} |", self.backend, self.dlock)
    }
}

#[derive(Default)]
pub struct Report(Vec<Row>);

impl Report {
    pub fn add(&mut self, row: Row) {
        eprintln!("{} {row}", row.measure);
        self.0.push(row);
    }

    /// The rows of each measure, in the order in which the measures came.
    fn by_measure(&self) -> impl Iterator<Item = (&str, impl Iterator<Item = &Row>)> {
        let measures = itertools::Itertools::unique(self.0.iter().map(|row| row.measure.as_str()));
        measures.map(|measure| (measure, self.0.iter().filter(move |row| row.measure == measure)))
    }

    /// Each target that is set against a peer, as a bar on a logarithmic scale.
    pub fn plot(&self) -> String {
        const EVEN: f64 = 520.0;
        let x = |times: f64| EVEN + times.clamp(0.1, 1000.0).log10() * 110.0;
        let (mut body, mut y) = (String::new(), 30);
        for (measure, rows) in self.by_measure() {
            let mut heading = Some(measure);
            for row in rows {
                let (Target::TimesPeer(target), Some(times), Some((peer, _))) =
                    (row.target, row.times_peer(), &row.peer)
                else {
                    continue;
                };
                if let Some(heading) = heading.take() {
                    y += 26;
                    let _ = writeln!(
                        body,
                        r#"<text x="10" y="{y}" font-weight="bold">{heading}</text>"#
                    );
                }
                y += 18;
                let colour = if times >= target { "#2a7f62" } else { "#c4503a" };
                let (left, width, top) = (x(times).min(EVEN), (x(times) - EVEN).abs(), y - 11);
                let label_at = x(times).max(x(target)).max(EVEN) + 6.0;
                let _ = writeln!(
                    body,
                    r#"<text x="22" y="{y}">{}, against {peer}</text><rect x="{left:.0}" y="{top}" width="{width:.0}" height="13" fill="{colour}"/><rect x="{:.0}" y="{top}" width="2" height="13"/><text x="{label_at:.0}" y="{y}">{}×</text>"#,
                    row.backend,
                    x(target),
                    rounded(times),
                );
            }
        }
        let height = y + 16;
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="920" height="{height}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/><rect x="{EVEN}" y="34" width="1" height="{height}" fill="#999"/>
<text x="10" y="22">How many times as good as the peer dlock is, on a logarithmic scale. The black mark is the target; red misses it.</text>
{body}</svg>
"##
        )
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (measure, mut rows) in self.by_measure() {
            writeln!(
                f,
                "### {measure}\n\n| | dlock | peer | times as good | target |\n|---|---|---|---|---|"
            )?;
            rows.try_for_each(|row| writeln!(f, "{row}"))?;
            writeln!(f)?;
        }
        Ok(())
    }
}
