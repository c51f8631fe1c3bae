//! Passwords that are kept in a file, because they change while dlock runs.

use std::path::Path;

use crate::lock::{Error, Result, printable};

/// The file's text, without the line break that editors and `echo` add.
pub fn read(path: &Path) -> Result<String> {
    // The program that rotates the password may not have written the file yet, so this is an error
    // that callers retry.
    let unreadable = |error: std::io::Error| {
        let path = path.to_string_lossy();
        Error::unreachable(format!("cannot read the password file {}: {error}", printable(&path)))
            .with_source(error)
    };
    let text = std::fs::read_to_string(path).map_err(unreadable)?;
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
}
