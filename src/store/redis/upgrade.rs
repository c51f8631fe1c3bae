//! Converts the records of format 1 to entries, after a new marker has locked earlier releases out.
//!
//! Each record is replaced atomically, and only if it is still there. So processes may race, and
//! any of them can finish what another began.

use redis::cmd;

use super::connection::Connection;
use super::layout::{self, HASH};
use super::locate::in_time;
use super::scan::Scan;
use crate::lock::Result;
use crate::store::Value;

const SCRIPT: &str = concat!(include_str!("queue.lua"), include_str!("upgrade.lua"));

/// Converts every record. Returns false if it stopped early because the marker changed.
pub async fn convert_records(connection: &mut Connection, stamp: &str) -> Result<bool> {
    let (address, mut scan) = (connection.address.clone(), Scan::new(""));
    while let Some(page) = in_time(&address, scan.next_page(connection)).await? {
        let mut command = cmd("EVAL");
        command.arg(SCRIPT).arg(1).arg(HASH).arg(stamp);
        let mut has_records = false;
        for (key, stored) in page {
            let Some((digits, record)) = stored.split_first_chunk() else { continue };
            let Some(version) = layout::number(digits) else { continue };
            // A damaged record is left unconverted, so every later step on its key fails.
            let Ok(values) = Value::from_format_1(record, version) else { continue };
            command.arg(layout::field(&key)).arg(digits).arg(values.len());
            for (value, _) in values {
                command.arg(&value.bytes[..]);
            }
            has_records = true;
        }
        if has_records {
            let answer = in_time(&address, connection.call_on_key(&command, None)).await?;
            if !connection.parse::<bool>(answer)? {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
