//! Tables, JSON and YAML in which users' text cannot control a terminal.

use anstyle::{AnsiColor, Style};
use comfy_table::{Table, presets};
use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

use crate::lock::{is_unsafe_to_print, printable};

pub const PLAIN: Style = Style::new();
pub const HEADING: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

/// Styles the lines and makes them safe to print. Every line passes through here, so a name cannot
/// send escape sequences to the terminal.
pub fn paint(lines: impl IntoIterator<Item = (Style, String)>) -> String {
    lines
        .into_iter()
        .map(|(style, line)| format!("{style}{}{style:#}\n", printable(&line)))
        .join("")
}

/// Aligns the columns that have anything in them.
pub fn lay_out<const N: usize>(
    columns: &[&str; N],
    rows: &[(Style, [String; N])],
) -> Vec<(Style, String)> {
    if rows.is_empty() {
        return Vec::new();
    }
    let is_used = |&column: &usize| rows.iter().any(|(_, cells)| !cells[column].is_empty());
    let used: Vec<_> = (0..N).filter(is_used).collect();
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_row(used.iter().map(|&column| columns[column]));
    table.add_rows(rows.iter().map(|(_, cells)| used.iter().map(|&column| &cells[column])));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    let styles = [HEADING].into_iter().chain(rows.iter().map(|(style, _)| *style));
    styles.zip(table.lines().map(|line| line.trim_end().to_owned())).collect()
}

/// A span of time as kubectl shows ages.
pub fn between(earlier: Timestamp, later: Timestamp) -> String {
    match later.duration_since(earlier).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn pretty_json(report: &impl Serialize) -> anyhow::Result<String> {
    Ok(escape_controls(&serde_json::to_string_pretty(report)?) + "\n")
}

/// Renders YAML. The YAML encoder does not escape Unicode's text-direction controls, so a report
/// with any unsafe character is printed as escaped JSON, which is valid YAML too.
pub fn yaml(report: &impl Serialize) -> anyhow::Result<String> {
    let yaml = serde_saphyr::to_string(report)?;
    if yaml.chars().any(|c| c != '\n' && is_unsafe_to_print(c)) {
        return pretty_json(report);
    }
    Ok(yaml)
}

/// Escapes the characters in `json` that are unsafe to print. Of the control characters, the JSON
/// encoder escapes only ASCII's first 32.
pub fn escape_controls(json: &str) -> String {
    let mut shown = String::with_capacity(json.len());
    for c in json.chars() {
        if c != '\n' && is_unsafe_to_print(c) {
            shown += &format!("\\u{:04x}", u32::from(c));
        } else {
            shown.push(c);
        }
    }
    shown
}
