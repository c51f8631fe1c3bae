//! The reference of commands, from their definitions.

use clap::{Arg, Command};
use itertools::Itertools;

use super::{NOTICE, cell};

pub fn page() -> String {
    let mut dlock = dlock::cli::command().disable_help_subcommand(true);
    dlock.build();
    let commands = || dlock.get_subcommands().filter(|command| !command.is_hide_set());
    let mut page = format!("<!-- {NOTICE} -->\n# Commands\n\n| command | does |\n|---|---|\n");
    for command in commands() {
        let (name, about) = (command.get_name(), command.get_about().unwrap());
        page += &format!("| [`dlock {name}`](#dlock-{name}) | {} |\n", cell(&about.to_string()));
    }
    page + &commands().map(section).join("")
}

fn section(command: &Command) -> String {
    let name = command.get_name();
    let about = command.get_long_about().or(command.get_about()).unwrap();
    let usage = command.clone().render_usage().to_string();
    let usage = usage.trim_start_matches("Usage:").lines().map(str::trim).join("\n");
    let mut section = format!("\n## dlock {name}\n\n{about}\n\n```\n{usage}\n```\n");
    let shown = command.get_arguments().filter(|arg| !arg.is_hide_set() && arg.get_id() != "help");
    let rows = shown.map(row).join("");
    if !rows.is_empty() {
        section +=
            &format!("\n| argument | variable | default | meaning |\n|---|---|---|---|\n{rows}");
    }
    if let Some(more) = command.get_after_long_help().or(command.get_after_help()) {
        section += &format!("\n```\n{}\n```\n", more.to_string().trim_end());
    }
    section
}

fn row(arg: &Arg) -> String {
    let short = arg.get_short().filter(|_| arg.get_long().is_some());
    let short = short.map(|letter| format!("`-{letter}`, ")).unwrap_or_default();
    let variable = arg.get_env().map(|name| format!("`{}`", name.display())).unwrap_or_default();

    let help = arg.get_long_help().or(arg.get_help()).map(ToString::to_string).unwrap_or_default();
    let (meaning, described) = help.split_once("[default: ").unwrap_or((&help, ""));
    let (mut meaning, mut default) = (meaning.trim().to_owned(), described.replace(']', ""));
    if arg.get_action().takes_values() {
        default.extend(arg.get_default_values().iter().map(|v| format!("`{}`", v.display())));
        let choices = arg.get_possible_values();
        if !choices.is_empty() {
            let choices =
                choices.iter().map(|choice| format!("`{}`", choice.get_name())).join(", ");
            meaning += &format!(" ({choices})");
        }
    }
    let cells = [format!("{short}`{arg}`"), variable, default, meaning];
    format!("| {} |\n", cells.iter().map(|text| cell(text)).join(" | "))
}
