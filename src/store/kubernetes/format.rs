//! How a record is written into a Lease.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::lock::{Error, Key, Result, Version, printable};
use crate::store::{Stored, Write};

/// Marks dlock's Leases, and gives their format's version.
pub const FORMAT_LABEL: &str = "dlock.dev/format";
const FORMAT: &str = "1";
const KEY_ANNOTATION: &str = "dlock.dev/key";
const RECORD_ANNOTATION: &str = "dlock.dev/record";
const LONGEST_READABLE_PART: usize = 40;

/// The Lease that keeps a key.
#[derive(Debug, PartialEq, Eq)]
pub struct Place {
    pub namespace: String,
    pub name: String,
}

impl Place {
    /// The name is `dlock-`, as much of the key as a name can hold, and a digest of all of it.
    pub fn of(key: &Key, default_namespace: &str) -> Self {
        let namespace = namespace_of(key.name());
        let name = &key.name()[namespace.map_or(0, |namespace| namespace.len() + 1)..];
        let words =
            name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let mut readable = itertools::join(std::iter::once("dlock").chain(words), "-");
        readable.truncate(LONGEST_READABLE_PART);
        let digest = ring::digest::digest(&ring::digest::SHA256, key.as_stored().as_bytes());
        let digest = digest.as_ref().first_chunk().copied().map_or(0, u128::from_be_bytes);
        Self {
            namespace: namespace.unwrap_or(default_namespace).to_owned(),
            name: format!("{}-{digest:032x}", readable.trim_end_matches('-').to_ascii_lowercase()),
        }
    }
}

/// The namespace that a key starts with, if it does.
pub fn namespace_of(key: &str) -> Option<&str> {
    let (namespace, _) = key.split_once('/')?;
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    ((1..=63).contains(&namespace.len()) && namespace.bytes().all(allowed)).then_some(namespace)
}

/// The key that a Lease keeps. One that names a key whose place it is not counts for nothing,
/// or a tenant could speak for another namespace's locks.
pub fn key_of(lease: &Lease, default_namespace: &str) -> Option<Key> {
    let key = Key::from_stored(lease.annotations().get(KEY_ANNOTATION)?);
    let place = Place { namespace: lease.namespace()?, name: lease.name_any() };
    (Place::of(&key, default_namespace) == place).then_some(key)
}

/// The Lease for a write, which also serves as a merge patch over the version `over`.
pub fn lease(write: &Write, place: &Place, over: Option<Version>) -> Value {
    let holder = write.holder.as_ref();
    json!({
        "metadata": {
            "name": place.name,
            "resourceVersion": over.map(|version| version.to_string()),
            // This turns off the tracking of fields' owners, a third of the server's work for a write.
            "managedFields": [{}],
            "labels": { FORMAT_LABEL: FORMAT },
            "annotations": {
                KEY_ANNOTATION: write.key.as_stored(),
                RECORD_ANNOTATION: BASE64.encode(write.value.as_deref().unwrap_or_default()),
            },
        },
        "spec": {
            "holderIdentity": holder.map(|(name, _)| printable(name)),
            "leaseDurationSeconds": holder.map(|(_, lease)| lease.as_secs_f64().ceil() as i32),
            "renewTime": MicroTime(jiff::Timestamp::now()),
        },
    })
}

/// A `resourceVersion` as a number, which it is on any API server that stores in etcd or kine.
pub fn version(resource_version: &Option<String>) -> Result<Version> {
    let text = resource_version.as_deref().unwrap_or_default();
    text.parse().ok().filter(|version| *version < 1 << 53).ok_or_else(|| {
        Error::Refused(format!("the resourceVersion {text:?} cannot serve as a fencing token"))
    })
}

/// What a Lease holds.
#[derive(Clone, Debug)]
pub struct Contents {
    pub version: Version,
    /// None when it was emptied.
    pub value: Result<Option<Bytes>>,
}

impl Contents {
    pub fn of(lease: &Lease, key: &Key) -> Self {
        match version(&lease.metadata.resource_version) {
            Ok(version) => Self { version, value: record(lease, key) },
            Err(error) => Self { version: 0, value: Err(error) },
        }
    }

    pub fn stored(self) -> Result<Option<Stored>> {
        Ok(self.value?.map(|value| Stored { version: self.version, value }))
    }
}

fn record(lease: &Lease, key: &Key) -> Result<Option<Bytes>> {
    let unreadable = |why: &str| Error::Corrupt(format!("the Lease {} {why}", lease.name_any()));
    if lease.labels().get(FORMAT_LABEL).is_some_and(|format| format != FORMAT) {
        return Err(unreadable("is from a newer dlock"));
    }
    let annotation = |name| lease.annotations().get(name).map(String::as_str);
    let text = annotation(RECORD_ANNOTATION)
        .filter(|_| annotation(KEY_ANNOTATION) == Some(key.as_stored()))
        .ok_or_else(|| unreadable("has lost dlock's annotations"))?;
    let bytes = BASE64.decode(text).map_err(|_| unreadable("has a damaged record"))?;
    let has_holder = lease.spec.as_ref().is_some_and(|spec| spec.holder_identity.is_some());
    match bytes.is_empty() {
        true if has_holder => Err(unreadable("has a holder but no record")),
        true => Ok(None),
        false => Ok(Some(bytes.into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    fn written(key: &Key, value: &[u8]) -> Value {
        let (place, holder) =
            (Place::of(key, "default"), Some(("a".into(), crate::lock::MIN_LEASE)));
        let value = Some(Bytes::copy_from_slice(value));
        let write =
            Write { key: key.clone(), expected: None, value, grants: true, notify: true, holder };
        let mut lease = lease(&write, &place, Some(7));
        lease["metadata"]["namespace"] = place.namespace.into();
        lease
    }

    #[test]
    fn any_key_gets_a_valid_name_and_reads_back() {
        fuzz::values((fuzz::text(), fuzz::text()), |(name, value)| {
            let (key, value) = (Key::from_stored(&format!("team/{name}")), format!("r{value}"));
            let lease: Lease = serde_json::from_value(written(&key, value.as_bytes())).unwrap();
            assert!(namespace_of(&format!("{}/", &lease.name_any()[..38])).is_some());
            assert_eq!(key_of(&lease, "default").as_ref(), Some(&key));
            let stored = Contents::of(&lease, &key).stored();
            assert_eq!(stored, Ok(Some(Stored { version: 7, value: value.into() })));
        });
    }

    #[test]
    fn a_fuzzed_lease_with_a_holder_is_never_read_as_free() {
        let key = Key::from_stored("team/web");
        fuzz::documents(&[written(&key, b"record")], |json| {
            let Ok(lease) = serde_json::from_value::<Lease>(json.clone()) else { return };
            key_of(&lease, "default");
            let is_free = Contents::of(&lease, &key).stored() == Ok(None);
            assert!(!is_free || json["spec"]["holderIdentity"].is_null());
        });
    }
}
