//! A survey: one consistent reading of a server's identity, its clock and dlock's marker.

use redis::{Cmd, Value, cmd};

use super::connection::{Connection, unreachable};
use super::layout::{self, HASH};
use super::marker::Marker;
use super::server_info::{ServerInfo, check_product};
use crate::lock::{Error, Result, Version};

type OptionalBytes = Option<Vec<u8>>;
/// The script's answer: the stamp, the marker, the version, the clock and INFO.
type SurveyReply = (OptionalBytes, OptionalBytes, OptionalBytes, u64, Vec<u8>);

#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub server: ServerInfo,
    /// A random id that is replaced whenever the marker is written. Empty if the hash has none.
    pub stamp: String,
    pub marker: Option<Marker>,
    /// The last version that was given out.
    pub version: Version,
    pub clock_micros: u64,
}

impl Survey {
    pub fn command() -> Cmd {
        cmd("EVAL").arg(include_str!("survey.lua")).arg(1).arg(HASH).take()
    }

    pub async fn take(connection: &mut Connection) -> Result<Self> {
        let answer = connection.call_on_key(&Self::command(), None).await?;
        Self::read(connection, answer).await
    }

    /// Whether the server was promoted from a replica, and dlock has not yet given it a marker of
    /// its own.
    pub fn is_promoted(&self) -> bool {
        let ServerInfo { has_replicated, former_replication_id, .. } = &self.server;
        self.marker.as_ref().is_none_or(|marker| !marker.belongs_to(&self.server))
            && has_replicated.unwrap_or(former_replication_id.is_some())
    }

    pub fn is_deposed(&self) -> bool {
        let marker = self.marker.as_ref().filter(|_| !self.is_promoted());
        marker.is_some_and(|marker| marker.lineage.deposed_by.is_some())
    }

    /// The server's generation, counting a promotion that the marker does not record yet.
    pub fn generation(&self) -> u32 {
        let stored = self.marker.as_ref().map_or(0, |marker| marker.lineage.generation);
        stored.saturating_add(self.is_promoted().into())
    }

    /// The command that replaces the marker, unless its stamp has changed since this survey.
    pub fn swap(&self, new: &Marker, stamp: &str) -> Cmd {
        let mut command = cmd("EVAL");
        command.arg(include_str!("mark.lua")).arg(1).arg(HASH).arg(&self.stamp).arg(stamp);
        command.arg(new.encode()).arg(&layout::digits(new.version_floor(self)));
        command
    }

    /// Decodes the answer to [`Self::command`]. If the script could not call INFO, this surveys the
    /// server again with INFO outside the script.
    pub async fn read(connection: &mut Connection, answer: Value) -> Result<Self> {
        let found: Result<SurveyReply> = connection.parse(answer);
        if let Err(Error::Refused(_)) = found {
            // A server that only imitates Redis may fail the script with an obscure error. INFO
            // lets dlock name the product instead.
            let info = connection.call(&cmd("INFO")).await;
            let info: String = info.and_then(|info| connection.parse(info)).unwrap_or_default();
            check_product(&connection.address, &info)?;
        }
        let found = found?;
        if found.4.is_empty() {
            return Self::take_around_script(connection).await;
        }
        let server = ServerInfo::read(&connection.address, &found.4)?;
        Self::new(found, server)
    }

    /// Surveys a server that does not let scripts call INFO, by calling INFO before and after the
    /// script. If both show the same server, the marker in between was read from that server.
    async fn take_around_script(connection: &mut Connection) -> Result<Self> {
        connection.keeps_info_from_scripts = true;
        connection.queue(cmd("INFO").arg("crdt"));
        connection.queue(&cmd("INFO"));
        let crdt = connection.receive().await?;
        let before: Vec<u8> = connection.receive_as().await?;
        // A server may answer with an error for a section that it lacks.
        let crdt: String = connection.parse(crdt).unwrap_or_default();
        check_product(&connection.address, &crdt)?;
        let before = ServerInfo::read(&connection.address, &before)?;

        let found = connection.call_on_key(&Self::command(), Some(&cmd("INFO"))).await?;
        let after: Vec<u8> = connection.receive_as().await?;
        let mut server = ServerInfo::read(&connection.address, &after)?;
        if (&before.run_id, &before.replication_id) != (&server.run_id, &server.replication_id) {
            return Err(unreachable(&connection.address, "has just restarted or failed over"));
        }
        // The run id may be that of a proxy, and stay the same when the server behind it changes.
        // So the replication id is added, and each new one counts as a new server.
        server.run_id = format!("{}-{}", server.run_id, server.replication_id);
        Self::new(connection.parse(found)?, server)
    }

    fn new(
        (stamp, marker, version, clock_micros, _): SurveyReply,
        server: ServerInfo,
    ) -> Result<Self> {
        let version = version.and_then(|digits| String::from_utf8(digits).ok()?.parse().ok());
        let stamp = String::from_utf8_lossy(&stamp.unwrap_or_default()).into_owned();
        let marker = marker.as_deref().map(Marker::decode).transpose()?;
        // A hash that has lost its stamp or its version may have lost entries too. Ignoring its
        // marker starts a new epoch.
        let marker = marker.filter(|_| version.is_some() && !stamp.is_empty());
        Ok(Self { server, stamp, marker, version: version.unwrap_or(0), clock_micros })
    }
}
