//! How an entry is written into a Lease.

use std::fmt::Display;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use compact_str::CompactString;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use serde_json::{Value as Json, json};

use crate::lock::{Error, Key, Result, StoredClaim, Token, Version, printable};
use crate::store::{Content, Entry, EntryId, Read, Value};

/// The label that identifies dlock's Leases. Its value is the format's version.
pub const FORMAT_LABEL: &str = "dlock.dev/format";
const FORMAT: &str = "2";
const KEY_LABEL: &str = "dlock.dev/digest";
/// Bounds on an entry's position, with which a list can select part of a queue. The main Lease has
/// the widest bounds, so that every list includes it.
const MIN_LABEL: &str = "dlock.dev/min-position";
const MAX_LABEL: &str = "dlock.dev/max-position";
const KEY_ANNOTATION: &str = "dlock.dev/key";
const CLAIM_ANNOTATION: &str = "dlock.dev/claim";
/// The entry's position. If the annotation is absent, the position is the Lease's version.
const POSITION_ANNOTATION: &str = "dlock.dev/position";
/// A random number, since the API server gives no new version to a write that changes nothing.
const WRITE_ANNOTATION: &str = "dlock.dev/write";
/// Format 1 kept a whole queue here.
const RECORD_ANNOTATION: &str = "dlock.dev/record";
/// The version that a Lease in format 1 had before its upgrade began.
const FROZEN_ANNOTATION: &str = "dlock.dev/record-version";
const LONGEST_READABLE_PART: usize = 40;

/// A key's main Lease. The key's other Leases have its name, a dot and a suffix.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LeaseLocation {
    pub namespace: String,
    pub name: String,
}

impl LeaseLocation {
    /// The name is `dlock-`, as much of the key as a name can hold, and a digest of all of it.
    pub fn of(key: &Key, default_namespace: &str) -> Self {
        let namespace = namespace_of(key.name());
        let name = &key.name()[namespace.map_or(0, |namespace| namespace.len() + 1)..];
        let words =
            name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let mut readable = itertools::join(std::iter::once("dlock").chain(words), "-");
        readable.truncate(LONGEST_READABLE_PART);
        let digest =
            aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, key.as_stored().as_bytes());
        let digest = digest.as_ref().first_chunk().copied().map_or(0, u128::from_be_bytes);
        Self {
            namespace: namespace.unwrap_or(default_namespace).to_owned(),
            name: format!("{}-{digest:032x}", readable.trim_end_matches('-').to_ascii_lowercase()),
        }
    }

    /// The location that a Lease's namespace and name imply. The key in its annotation is ignored,
    /// because a tenant could otherwise forge entries for another namespace's locks.
    pub fn of_lease(lease: &Lease) -> Self {
        let name = lease.metadata.name.as_deref().unwrap_or_default();
        let main = name.split_once('.').map_or(name, |(main, _)| main);
        Self { namespace: lease.namespace().unwrap_or_default(), name: main.to_owned() }
    }

    /// The name of one of the key's other Leases.
    pub fn name_with(&self, suffix: impl Display) -> String {
        format!("{}.{suffix}", self.name)
    }

    /// Selects the key's Leases in format 2.
    pub fn selector(&self) -> String {
        format!("{KEY_LABEL}={}", self.digest())
    }

    /// Selects the main Lease, and the entries that may be in this range of positions.
    pub fn selector_for(&self, after: Token, up_to: Token) -> String {
        format!("{},{MAX_LABEL}>{after},{MIN_LABEL}<{}", self.selector(), up_to + 1)
    }

    fn digest(&self) -> &str {
        self.name.rsplit_once('-').map_or("", |(_, digest)| digest)
    }
}

/// The namespace that a key starts with, if it does.
pub fn namespace_of(key: &str) -> Option<&str> {
    let (namespace, _) = key.split_once('/')?;
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    ((1..=63).contains(&namespace.len()) && namespace.bytes().all(allowed)).then_some(namespace)
}

/// A `resourceVersion` as a number, which it is on any API server that stores in etcd or kine.
pub fn version(resource_version: &Option<String>) -> Result<Version> {
    let text = resource_version.as_deref().unwrap_or_default();
    text.parse().ok().filter(|version| *version < 1 << 53).ok_or_else(|| {
        Error::refused(format!("the resourceVersion {text:?} cannot serve as a fencing token"))
    })
}

/// What to write into a Lease.
pub enum LeaseDraft<'a> {
    Empty,
    /// An entry at the back of the queue. Its position is the version of this write, which is known
    /// to be above the given version.
    AtBack(&'a Value, Version),
    At(&'a Value, Token),
    /// The first step in upgrading a Lease in format 1 that has this version. It shuts earlier
    /// releases out, and keeps the record.
    Frozen(Version),
}

impl LeaseDraft<'_> {
    /// The JSON of a merge patch that requires the version `over`, or else of a new Lease.
    pub fn to_json(
        &self,
        key: &Key,
        location: &LeaseLocation,
        name: &str,
        over: Option<Version>,
    ) -> Json {
        let (value, position, bounds) = match *self {
            Self::Empty | Self::Frozen(_) => (None, None, None),
            Self::AtBack(value, above) => (Some(value), None, Some((above, Read::END))),
            Self::At(value, position) => (Some(value), Some(position), Some((position, position))),
        };
        let bounds = if name == location.name { Some((0, Read::END)) } else { bounds };
        let mut lease = json!({"metadata": {
            "name": name,
            "resourceVersion": over.map(|version| version.to_string()),
            // This turns off field management, which is a third of the server's work for a write.
            "managedFields": [{}],
            "labels": {
                FORMAT_LABEL: FORMAT,
                KEY_LABEL: location.digest(),
                MIN_LABEL: bounds.map(|(min, _)| min.to_string()),
                MAX_LABEL: bounds.map(|(_, max)| max.to_string()),
            },
        }});
        if let Self::Frozen(version) = self {
            lease["metadata"]["annotations"] = json!({ FROZEN_ANNOTATION: version.to_string() });
            return lease;
        }
        lease["metadata"]["annotations"] = json!({
            KEY_ANNOTATION: key.as_stored(),
            CLAIM_ANNOTATION: value.map_or_else(String::new, |value| BASE64.encode(&value.bytes)),
            POSITION_ANNOTATION: position.map(|position| position.to_string()),
            WRITE_ANNOTATION: rand::random::<u64>().to_string(),
            RECORD_ANNOTATION: null,
            FROZEN_ANNOTATION: null,
        });
        let request = value.map(|value| &value.request);
        lease["spec"] = json!({
            "holderIdentity": request.map(|request| printable(&request.holder)),
            "leaseDurationSeconds": request.map(|request| request.lease.as_secs_f64().ceil() as i32),
            "renewTime": MicroTime(jiff::Timestamp::now()),
        });
        for part in ["labels", "annotations"].into_iter().filter(|_| over.is_none()) {
            if let Some(part) = lease["metadata"][part].as_object_mut() {
                part.retain(|_, value| !value.is_null());
            }
        }
        lease
    }
}

/// One version of a Lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredLease {
    pub name: CompactString,
    pub version: Version,
    /// The key in the Lease's annotation, if the Lease is at that key's location.
    pub key: Option<Key>,
    /// The random id of the write that gave the entry its position. `None` once the position is
    /// stored in an annotation.
    pub placed_by: Option<u64>,
    pub contents: LeaseContents,
}

/// What a Lease holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LeaseContents {
    Empty,
    Entry(Token, Result<Bytes>),
    /// A record in format 1, which is empty if the key was free.
    Format1 {
        record: Bytes,
        written: Version,
        is_frozen: bool,
    },
    /// The Lease's position in the queue is unknown, so it blocks its whole key.
    Unreadable(Error),
}

impl StoredLease {
    pub fn of(lease: &Lease, default_namespace: &str) -> Result<Self> {
        let (version, location) =
            (version(&lease.metadata.resource_version)?, LeaseLocation::of_lease(lease));
        let annotation = |name| lease.annotations().get(name);
        let key = annotation(KEY_ANNOTATION).map(|key| Key::from_stored(key));
        let key = key.filter(|key| LeaseLocation::of(key, default_namespace) == location);
        let contents = match key {
            Some(_) => contents(lease, &location, version),
            None => Err(unreadable(lease, "has lost dlock's annotations")),
        };
        let contents = contents.unwrap_or_else(LeaseContents::Unreadable);
        let placed_by = annotation(WRITE_ANNOTATION).and_then(|id| id.parse().ok()).filter(|_| {
            matches!(contents, LeaseContents::Entry(..))
                && annotation(POSITION_ANNOTATION).is_none()
        });
        Ok(Self { name: lease.name_any().into(), version, key, placed_by, contents })
    }

    pub fn is_empty(&self) -> bool {
        match &self.contents {
            LeaseContents::Format1 { record, .. } => record.is_empty(),
            contents => *contents == LeaseContents::Empty,
        }
    }

    /// Whether this Lease must be upgraded or repaired before its key's entries can be read.
    pub fn stops_its_key(&self) -> bool {
        matches!(self.contents, LeaseContents::Format1 { .. } | LeaseContents::Unreadable(_))
    }

    pub fn position(&self) -> Option<Token> {
        match self.contents {
            LeaseContents::Entry(position, _) => Some(position),
            _ => None,
        }
    }

    /// The value that writes the Lease's claim back unchanged. `None` unless it has a readable
    /// claim.
    pub fn value(&self) -> Option<Value> {
        let LeaseContents::Entry(_, Ok(bytes)) = &self.contents else { return None };
        Some(Value::new(&StoredClaim::decode(bytes).ok()?))
    }

    pub fn entry(&self) -> Option<Entry> {
        let LeaseContents::Entry(position, claim) = &self.contents else { return None };
        let id = EntryId {
            position: *position,
            version: self.version,
            handle: self.name.clone(),
            token_offset: 0,
        };
        Some(Entry { id, content: claim.clone().map(Content::Claim) })
    }
}

fn unreadable(lease: &Lease, why: &str) -> Error {
    Error::Corrupt(format!("the Lease {} {why}", lease.name_any()))
}

fn contents(lease: &Lease, location: &LeaseLocation, version: Version) -> Result<LeaseContents> {
    let label = |name| lease.labels().get(name).map(String::as_str);
    let annotation = |name| lease.annotations().get(name).map(String::as_str);
    let damaged = |part: &str| unreadable(lease, &format!("has a damaged {part}"));
    let number = |text: &str| text.parse().ok().filter(|number| (1..Read::END).contains(number));
    let has_holder = lease.spec.as_ref().is_some_and(|spec| spec.holder_identity.is_some());
    let bytes = |name, part| match annotation(name).map(|text| BASE64.decode(text)) {
        Some(Ok(bytes)) if !(bytes.is_empty() && has_holder) => Ok(Bytes::from(bytes)),
        _ => Err(damaged(part)),
    };
    let is_main = lease.metadata.name.as_ref() == Some(&location.name);
    let format1 = |written, is_frozen| {
        Ok(LeaseContents::Format1 {
            record: bytes(RECORD_ANNOTATION, "record")?,
            written,
            is_frozen,
        })
    };
    let bound = |name| label(name).and_then(|text| text.parse::<Token>().ok());
    match (label(FORMAT_LABEL), annotation(FROZEN_ANNOTATION)) {
        (Some("1") | None, _) if is_main && label(KEY_LABEL).is_none() => format1(version, false),
        (Some(format), _) if format != FORMAT && format != "1" => {
            Err(unreadable(lease, "is from a newer dlock"))
        }
        (format, _) if format != Some(FORMAT) || label(KEY_LABEL) != Some(location.digest()) => {
            Err(damaged("label"))
        }
        _ if is_main && (bound(MIN_LABEL), bound(MAX_LABEL)) != (Some(0), Some(Read::END)) => {
            Err(damaged("label"))
        }
        (_, Some(written)) if is_main => {
            format1(number(written).ok_or_else(|| damaged("record"))?, true)
        }
        _ => {
            let claim = bytes(CLAIM_ANNOTATION, "claim");
            if claim.as_ref().is_ok_and(Bytes::is_empty) {
                return Ok(LeaseContents::Empty);
            }
            let position = annotation(POSITION_ANNOTATION).map_or(Some(version), number);
            let has_bounds = bound(MIN_LABEL).and(bound(MAX_LABEL)).is_some();
            let position = position.filter(|_| has_bounds).ok_or_else(|| damaged("position"))?;
            Ok(LeaseContents::Entry(position, claim))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::fuzz;
    use crate::lock::{MIN_LEASE, Request};
    use crate::store::Lifetime;

    /// The Lease that the API server would keep, with the version 7.
    fn written(key: &Key, bytes: &[u8], position: Option<Token>) -> Json {
        let (location, request) =
            (LeaseLocation::of(key, "default"), Request::new("id", "a", MIN_LEASE));
        let (bytes, request) = (Bytes::copy_from_slice(bytes), Arc::new(request));
        let value = Value { bytes, request, lifetime: Lifetime::Renewed };
        let draft = position.map_or(LeaseDraft::AtBack(&value, 3), |at| LeaseDraft::At(&value, at));
        let mut lease = draft.to_json(key, &location, &location.name_with(1), None);
        lease["metadata"]["namespace"] = location.namespace.into();
        lease["metadata"]["resourceVersion"] = "7".into();
        lease
    }

    #[test]
    fn any_key_gets_a_valid_name_and_reads_back() {
        fuzz::values((fuzz::text(), fuzz::text()), |(name, claim)| {
            let (key, claim) = (Key::from_stored(&format!("team/{name}")), format!("c{claim}"));
            for (position, expected) in [(None, 7), (Some(5), 5)] {
                let lease = written(&key, claim.as_bytes(), position);
                let lease: Lease = serde_json::from_value(lease).unwrap();
                assert!(namespace_of(&format!("{}/", &lease.name_any()[..38])).is_some());
                let stored = StoredLease::of(&lease, "default").unwrap();
                assert_eq!(stored.key.as_ref(), Some(&key));
                assert_eq!(
                    stored.contents,
                    LeaseContents::Entry(expected, Ok(claim.clone().into()))
                );
            }
        });
    }

    #[test]
    fn a_fuzzed_lease_with_a_holder_is_never_read_as_free() {
        let key = Key::from_stored("team/web");
        let format_1 = json!({
            "metadata": {
                "name": LeaseLocation::of(&key, "default").name,
                "namespace": "team",
                "resourceVersion": "7",
                "labels": { FORMAT_LABEL: "1" },
                "annotations": { KEY_ANNOTATION: "team/web", RECORD_ANNOTATION: "cmVjb3Jk" },
            },
            "spec": { "holderIdentity": "a" },
        });
        let good = [written(&key, b"claim", None), written(&key, b"claim", Some(5)), format_1];
        fuzz::documents(&good, |json| {
            let Ok(lease) = serde_json::from_value::<Lease>(json.clone()) else { return };
            let is_free = StoredLease::of(&lease, "default").is_ok_and(|stored| stored.is_empty());
            assert!(!is_free || json["spec"]["holderIdentity"].is_null());
        });
    }
}
