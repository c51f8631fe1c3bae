//! Messages for the person who runs a command.

use std::io::Write;

/// Prints a message for the user in a single write. It goes to standard error, because standard
/// output belongs to the command.
pub fn say(message: impl std::fmt::Display) {
    let line = format!("dlock: {}\n", crate::lock::printable(&message.to_string()));
    let _ = std::io::stderr().write_all(line.as_bytes());
}
