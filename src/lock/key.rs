//! The name of a lock in a backend.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::input::check_text;
use super::{Error, Result, printable};

/// The longest name, counting its namespace prefix.
pub const MAX_NAME_BYTES: usize = 512;
/// The longest tag.
pub const MAX_TAG_BYTES: usize = 256;

// Names may not contain control characters, so no user's name can contain either of these.
const TAG_SEPARATOR: char = '\u{1f}';
const HEARTBEAT: &str = "\u{1e}heartbeat";

/// A name, with its `<namespace>/` prefix if it has one, and perhaps a tag.
///
/// Keys are compared byte for byte.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key(Arc<str>);

impl Key {
    /// The key of the lock `name`, or of one of the independent locks under it.
    pub fn new(namespace: Option<&str>, name: &str, tag: Option<&str>) -> Result<Self> {
        check_text("key", name, MAX_NAME_BYTES)?;
        let key: Arc<str> = match namespace {
            Some(namespace) => [namespace, "/", name].concat().into(),
            None => name.into(),
        };
        check_text("key", &key, MAX_NAME_BYTES)?;
        // Checking for printable ASCII is many times faster than `is_control`, and is enough for
        // nearly every key.
        let is_plain = key.bytes().fold(true, |plain, byte| plain & matches!(byte, b' '..=b'~'));
        if !is_plain && key.chars().any(char::is_control) {
            let key = printable(&key);
            return Err(Error::Invalid(format!("the key \"{key}\" contains a control character")));
        }
        Self(key).with_tag(tag)
    }

    /// Adds a tag to this key, which must not have one yet.
    pub(crate) fn with_tag(self, tag: Option<&str>) -> Result<Self> {
        let Some(tag) = tag else { return Ok(self) };
        check_text("tag", tag, MAX_TAG_BYTES)?;
        Ok(Self([&*self.0, TAG_SEPARATOR.encode_utf8(&mut [0]), tag].concat().into()))
    }

    /// The key of the heartbeat that `owner` renews for its claims with this namespace and lease.
    #[doc(hidden)]
    pub fn heartbeat(namespace: &str, owner: &str, lease: Duration) -> Self {
        let ms = lease.as_millis();
        Self(format!("{namespace}/{HEARTBEAT}{TAG_SEPARATOR}{owner}/{ms}").into())
    }

    /// Rebuilds a key from the text that [`Key::as_stored`] returned.
    pub fn from_stored(stored: &str) -> Self {
        Self(stored.into())
    }

    /// The name and tag as one string, which starts with the name and contains no NUL.
    pub fn as_stored(&self) -> &str {
        &self.0
    }

    /// The name with its namespace prefix, and without the tag.
    pub fn name(&self) -> &str {
        self.0.split_once(TAG_SEPARATOR).map_or(&self.0, |(name, _)| name)
    }

    /// The tag, if there is one.
    pub fn tag(&self) -> Option<&str> {
        self.0.split_once(TAG_SEPARATOR).map(|(_, tag)| tag)
    }

    /// Whether this is a heartbeat's key, which listings for people leave out.
    pub fn is_heartbeat(&self) -> bool {
        self.name().ends_with(HEARTBEAT)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.name().replace(HEARTBEAT, "(heartbeat)")))?;
        match self.tag() {
            Some(tag) => write!(f, " [{}]", printable(tag)),
            None => Ok(()),
        }
    }
}
