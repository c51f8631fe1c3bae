//! A write as the payload of a NOTIFY.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;

use crate::lock::{Key, Version};
use crate::store::Change;
use crate::store::sql::Marker;

const FORMAT: &str = "1";
const MAX_PAYLOAD_BYTES: usize = 7999;
const DELETED: &str = "-";
const TOO_LONG: &str = "?";

/// Every user of a database may use any channel, so the name is one that strangers cannot guess.
pub fn channel(marker: &Marker) -> String {
    format!("dlock_{}", marker.storage_id)
}

/// A committed write.
pub struct Notice {
    pub epoch_start: Version,
    pub version: Version,
    pub value: Option<Bytes>,
}

impl Notice {
    /// Text that is safe between quotes.
    pub fn payload(&self, key: &Key) -> String {
        let key = BASE64.encode(key.as_stored());
        let head = format!("{FORMAT} {key} {} {} ", self.epoch_start, self.version);
        match &self.value {
            None => head + DELETED,
            Some(value) if head.len() + value.len().div_ceil(3) * 4 > MAX_PAYLOAD_BYTES => {
                head + TOO_LONG
            }
            Some(value) => head + &BASE64.encode(value),
        }
    }
}

/// What a payload tells a process that is in the epoch that began at `epoch_start`.
pub fn read(payload: &str, epoch_start: Version) -> Option<Change> {
    let [FORMAT, key, epoch, version, value] = payload.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let key = Key::from_stored(str::from_utf8(&BASE64.decode(key).ok()?).ok()?);
    Some(match value {
        // A write from another epoch may have been lost.
        _ if value == TOO_LONG || epoch.parse() != Ok(epoch_start) => Change::Touched(key),
        DELETED => Change::Written(key, version.parse().ok()?, None),
        _ => Change::Written(key, version.parse().ok()?, Some(BASE64.decode(value).ok()?.into())),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn a_record_is_carried_only_if_it_fits_and_is_of_this_epoch() {
        let key = Key::from_stored("it's a key");
        let payload = |bytes: usize| {
            Notice { epoch_start: 5, version: 7, value: Some(vec![1; bytes].into()) }.payload(&key)
        };
        assert!((5900..6100).all(|bytes| payload(bytes).len() <= MAX_PAYLOAD_BYTES));
        let carried = read(&payload(3), 5);
        assert!(
            matches!(carried, Some(Change::Written(k, 7, Some(v))) if k == key && v.len() == 3)
        );
        assert!(matches!(read(&payload(3), 6), Some(Change::Touched(_))));
        assert!(matches!(read(&payload(6100), 5), Some(Change::Touched(_))));
        assert!(read("2 of a later format", 5).is_none());
    }

    #[test]
    fn any_notice_is_safe_between_quotes_and_reads_back() {
        fuzz::values(
            (fuzz::text(), 0..1u64 << 53, proptest::option::of(fuzz::text())),
            |(key, version, value)| {
                let (key, value) = (Key::from_stored(&key), value.map(Bytes::from));
                let payload =
                    Notice { epoch_start: 5, version, value: value.clone() }.payload(&key);
                assert!(!payload.contains(['\'', '\\', '\0']));
                let Some(Change::Written(k, v, read)) = read(&payload, 5) else {
                    panic!("{payload}")
                };
                assert_eq!((k, v, read), (key, version, value));
            },
        );
    }

    #[test]
    fn a_fuzzed_notice_is_a_delete_only_if_it_says_so() {
        fuzz::texts(&["1 a2V5 5 7 cmVjb3Jk", "1 a2V5 5 7 -", "1 a2V5 5 7 ?"], |payload| {
            let deletes = matches!(read(payload, 5), Some(Change::Written(_, _, None)));
            assert!(!deletes || payload.ends_with(" -"));
        });
    }
}
