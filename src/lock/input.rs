//! Checking users' text before it is stored.

use super::{Error, Result};

pub(super) fn check_text(what: &str, text: &str, max_bytes: usize) -> Result<()> {
    let fault = if text.is_empty() {
        "is empty".to_owned()
    } else if text.len() > max_bytes {
        format!("has {} bytes; the limit is {max_bytes}", text.len())
    } else if text.contains('\0') {
        "contains a NUL character".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!("the {what} {fault}")))
}
