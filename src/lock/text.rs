//! Showing users' text safely.

use std::borrow::Cow;

/// Escapes the characters that could control a terminal or forge a log line.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.chars().any(is_unsafe_to_print) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if is_unsafe_to_print(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    Cow::Owned(shown)
}

/// Whether a character could control a terminal or forge a log line.
pub fn is_unsafe_to_print(c: char) -> bool {
    // The ranges are the line separators and the controls of writing direction.
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
