//! What a server reports about itself in INFO.

use super::connection::refused;
use super::url::HostPort;
use crate::lock::Result;

#[derive(Clone, Debug, Default)]
pub struct ServerInfo {
    pub name: String,
    pub is_primary: bool,
    pub in_cluster: bool,
    pub run_id: String,
    pub replication_id: String,
    /// The replication id that the server had before it was promoted.
    pub former_replication_id: Option<String>,
    /// Whether the server has received data from a primary since it started. Redis 6 does not
    /// report this.
    pub has_replicated: Option<bool>,
    pub online_replicas: u32,
    pub eviction_policy: String,
}

impl ServerInfo {
    pub(super) fn read(address: &HostPort, info: &[u8]) -> Result<Self> {
        const HIDDEN: &str = "hides its run_id or master_replid from INFO, as a serverless or \
            proxied service may, so dlock could not notice a failover: use another backend";
        let info = String::from_utf8_lossy(info);
        check_product(address, &info)?;
        Self::from_info(&info).ok_or_else(|| refused(address, HIDDEN))
    }

    fn from_info(info: &str) -> Option<Self> {
        let get = |name| field(info, name);
        let nonzero = |name| get(name).filter(|value| value.bytes().any(|digit| digit != b'0'));
        Some(Self {
            name: match get("valkey_version") {
                Some(version) => format!("Valkey {version}"),
                None => format!("Redis {}", get("redis_version")?),
            },
            is_primary: get("role")? == "master",
            in_cluster: get("redis_mode").or(get("server_mode")) == Some("cluster"),
            run_id: nonzero("run_id")?.into(),
            replication_id: nonzero("master_replid")?.into(),
            former_replication_id: nonzero("master_replid2").map(Into::into),
            has_replicated: get("total_net_repl_input_bytes").map(|bytes| bytes != "0"),
            online_replicas: online_replicas(info),
            eviction_policy: get("maxmemory_policy").unwrap_or_default().into(),
        })
    }

    /// The replication id and the number of online replicas, in the form that `batch.lua` compares.
    pub fn replication_state(&self) -> String {
        format!("{}{}", self.replication_id, self.online_replicas)
    }
}

/// [`ServerInfo::replication_state`] from `INFO replication`, or none if the server is no primary.
pub fn primary_state(info: &str) -> Option<String> {
    let id = field(info, "master_replid").filter(|_| field(info, "role") == Some("master"))?;
    Some(format!("{id}{}", online_replicas(info)))
}

fn field<'a>(info: &'a str, name: &str) -> Option<&'a str> {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}

fn online_replicas(info: &str) -> u32 {
    info.matches("state=online").count() as u32
}

/// Refuses, by name, a server whose INFO shows that it cannot keep locks safely.
pub fn check_product(address: &HostPort, info: &str) -> Result<()> {
    const SEVERAL_PRIMARIES: [(&str, &str); 2] = [
        ("crdt_", "a Redis Enterprise Active-Active database"),
        ("role:active-replica", "a KeyDB active replica"),
    ];
    const LOOK_ALIKES: [(&str, &str); 4] = [
        ("dragonfly_version:", "Dragonfly"),
        ("garnet_version:", "Garnet"),
        ("kvrocks_version:", "Kvrocks"),
        ("upstash_version:", "Upstash"),
    ];
    let shows = |(start, _): &&(&str, &str)| info.lines().any(|line| line.starts_with(start));
    let (name, why) = if let Some((_, name)) = SEVERAL_PRIMARIES.iter().find(shows) {
        (name, "several of its servers take writes, so two could grant the same lock")
    } else if let Some((_, name)) = LOOK_ALIKES.iter().find(shows) {
        (name, "dlock relies on how Redis and Valkey themselves show a restart or a failover")
    } else {
        return Ok(());
    };
    Err(refused(address, format!("is {name}, which is not supported: {why}; use another backend")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz;

    #[test]
    fn fuzzed_info_never_gives_a_server_without_an_identity() {
        let info = "redis_version:8.2\r\nrole:master\r\nrun_id:a\r\nmaster_replid:b\r\nmaster_replid2:00\r\n";
        fuzz::texts(&[info], |info| {
            let server = ServerInfo::from_info(info);
            assert!(server.is_none_or(
                |server| !server.run_id.is_empty() && !server.replication_id.is_empty()
            ));
        });
    }
}
