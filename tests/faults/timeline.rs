//! Draws who held each lock, under the faults of the time.

use std::fmt::{Result, Write};
use std::ops::Range;
use std::time::Duration;

use crate::journal::Grant;
use crate::locks::{
    CLIENTS, COMMON, CROWDED, ELECTED, ELECTED_PAIR, LEADER, LockUse, READ_WRITE, permits,
};
use crate::plan::{Harm, Target};
use crate::trial::Record;

const SPAN: Duration = Duration::from_secs(45);
const WIDTH: f64 = 1000.0;
const PLOT: Range<f64> = 135.0..985.0;
const ROW: f64 = 24.0;
/// By `LockUse`, from palettes for colour-blind readers.
const COLOURS: [&str; 10] = [
    "#0072b2", "#56b4e9", "#e69f00", "#d55e00", "#009e73", "#cc79a7", "#444444", "#f0e442",
    "#882255", "#999999",
];

/// Shows the time around the failure, or else around the last failover.
pub fn draw(title: &str, record: &Record) -> String {
    let failover = record.episodes.iter().rfind(|episode| episode.fault.harm == Harm::FailOver);
    let focus = record.failure.as_ref().map(|failure| failure.time).or(failover.map(|e| e.start));
    let first = record.grants.first().map_or(Duration::ZERO, |grant| grant.work.first_write);
    let last = record.grants.last().map_or(Duration::ZERO, |grant| grant.work.last_write);
    let start = focus.unwrap_or(first).saturating_sub(SPAN / 2).min(last.saturating_sub(SPAN));
    let mut canvas = Canvas { body: String::new(), start: start.max(first), y: 56.0 };
    canvas.fill(title, record).expect("a String takes any text");
    let Canvas { body, y: height, .. } = canvas;
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' \
         font-family='sans-serif' font-size='12'>\n\
         <rect width='{WIDTH}' height='{height}' fill='white'/>\n{body}</svg>\n"
    )
}

struct Canvas {
    body: String,
    start: Duration,
    /// The top of the next row.
    y: f64,
}

impl Canvas {
    fn fill(&mut self, title: &str, record: &Record) -> Result {
        writeln!(
            self.body,
            "<text x='10' y='22' font-size='15' font-weight='bold'>{title}</text>"
        )?;
        self.heading("Faults")?;
        for target in Target::ALL {
            self.faults(target, record)?;
        }
        self.y += ROW;
        self.heading("Holders")?;
        let untagged = COMMON.into_iter().chain([CROWDED, CLIENTS, LEADER, ELECTED, ELECTED_PAIR]);
        for (lock, tagged) in untagged.map(|l| (l, false)).chain(COMMON.map(|l| (l, true))) {
            self.holders(lock, tagged, record)?;
        }
        self.axis()?;
        self.legend()
    }

    fn x(&self, time: Duration) -> f64 {
        let share = time.saturating_sub(self.start).div_duration_f64(SPAN).min(1.0);
        PLOT.start + share * (PLOT.end - PLOT.start)
    }

    fn shows(&self, from: Duration, to: Duration) -> bool {
        to >= self.start && from < self.start + SPAN
    }

    fn text(&mut self, x: f64, y: f64, attributes: &str, text: &str) -> Result {
        writeln!(self.body, "<text x='{x:.0}' y='{y:.0}'{attributes}>{text}</text>")
    }

    fn bar(&mut self, x: Range<f64>, y: f64, height: f64, colour: &str) -> Result {
        let (x, width) = (x.start, (x.end - x.start).max(0.7));
        writeln!(
            self.body,
            "<rect x='{x:.1}' y='{y:.1}' width='{width:.1}' height='{height:.1}' fill='{colour}'/>"
        )
    }

    fn heading(&mut self, text: &str) -> Result {
        self.text(10.0, self.y - 6.0, " font-weight='bold'", text)
    }

    fn row(&mut self, name: &str) -> Result {
        self.text(10.0, self.y + 15.0, "", name)?;
        self.bar(PLOT, self.y + 1.0, ROW - 4.0, "#f3f3f3")
    }

    fn faults(&mut self, target: Target, record: &Record) -> Result {
        self.row(target.name())?;
        for episode in &record.episodes {
            if episode.fault.target == target && self.shows(episode.start, episode.end) {
                let x = self.x(episode.start);
                self.bar(x..self.x(episode.end), self.y + 1.0, ROW - 4.0, "#f6c6c0")?;
                self.bar(x..x + 2.0, self.y + 1.0, ROW - 4.0, "#b3261e")?;
                self.text(x + 5.0, self.y + 15.0, " font-size='11'", episode.fault.harm.name())?;
            }
        }
        self.y += ROW;
        Ok(())
    }

    /// Holders that work side by side each get a lane.
    fn holders(&mut self, lock: &str, tagged: bool, record: &Record) -> Result {
        self.row(&if tagged { format!("{lock}, tagged") } else { lock.into() })?;
        let lanes = if lock == READ_WRITE { 4 } else { permits(lock) as usize };
        let (mut busy_until, height) = (vec![Duration::ZERO; lanes], (ROW - 4.0) / lanes as f64);
        for Grant { claim, work, .. } in &record.grants {
            if (&*claim.lock, claim.tag.is_some()) != (lock, tagged)
                || !self.shows(work.first_write, work.last_write)
            {
                continue;
            }
            let x = self.x(work.first_write)..self.x(work.last_write);
            let colour = COLOURS[claim.way as usize];
            if !claim.shared && permits(lock) == 1 {
                self.bar(x, self.y + 1.0, ROW - 4.0, colour)?;
                continue;
            }
            let lane = busy_until.iter().position(|&end| end <= work.first_write).unwrap_or(0);
            busy_until[lane] = work.last_write;
            self.bar(x, self.y + 1.0 + lane as f64 * height, height, colour)?;
        }
        self.y += ROW;
        Ok(())
    }

    fn axis(&mut self) -> Result {
        for second in (0..SPAN.as_secs()).step_by(5) {
            let x = self.x(self.start + Duration::from_secs(second));
            self.bar(x..x, self.y, 5.0, "#444444")?;
            self.text(x, self.y + 18.0, " text-anchor='middle'", &format!("{second} s"))?;
        }
        self.y += ROW * 1.5;
        Ok(())
    }

    fn legend(&mut self) -> Result {
        for way in LockUse::ALL {
            let (line, column) = (way as usize / 5, way as usize % 5);
            let (x, y) = (PLOT.start + column as f64 * 170.0, self.y + line as f64 * ROW);
            self.bar(x..x + 12.0, y, 12.0, COLOURS[way as usize])?;
            self.text(x + 17.0, y + 10.0, "", way.name())?;
        }
        self.y += ROW * 2.0;
        Ok(())
    }
}
