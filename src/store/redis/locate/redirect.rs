//! A Cluster node's answer that another node has the key.

use redis::Value;

use crate::store::redis::url::HostPort;

pub struct Redirect {
    pub(super) to: HostPort,
    /// The slot is being migrated, and the hash has moved already.
    pub(super) asking: bool,
}

impl Redirect {
    pub fn read(answer: &Value, speaker: &HostPort) -> Option<Self> {
        let Value::ServerError(error) = answer else { return None };
        let asking = match error.code() {
            "MOVED" => false,
            "ASK" => true,
            _ => return None,
        };
        let (_slot, endpoint) = error.details()?.split_once(' ')?;
        let (host, port) = endpoint.rsplit_once(':')?;
        Some(Self { to: announced(host, port.parse().ok()?, speaker), asking })
    }
}

/// The address that a node announced. An empty host stands for that of `speaker`, the node that
/// answered.
pub(super) fn announced(host: &str, port: u16, speaker: &HostPort) -> HostPort {
    HostPort { name: if host.is_empty() { speaker.name.clone() } else { host.into() }, port }
}
