//! Users' bytes and text as literals in a script.

use crate::store::sql::hex;

pub(super) fn bytes(bytes: impl AsRef<[u8]>) -> String {
    format!("x'{}'", hex(bytes))
}

pub(super) fn text(text: &str) -> String {
    format!("_utf8mb4 {}", bytes(text))
}
