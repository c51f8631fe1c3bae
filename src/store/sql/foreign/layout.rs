//! How another program's table is made.

use super::setting::Zone;
use crate::store::sql::hex;

/// The table's name and its columns. All names are already quoted for use in a statement.
pub struct TableLayout {
    pub table: String,
    pub name: String,
    pub longest_name: Option<usize>,
    /// Whether the names are of PostgreSQL's type `character`, which drops trailing spaces.
    pub pads_names: bool,
    /// The unique index on the names.
    pub index: String,
    pub since: TimeColumn,
    pub until: TimeColumn,
    /// ShedLock's `locked_by`.
    pub owner: Option<String>,
    /// The `id` column, if it has no default and so an insert must supply a value.
    pub id: Option<(String, IdType)>,
}

pub struct TimeColumn {
    pub column: String,
    /// The zone of the column's local times, or `None` if the column holds instants.
    pub zone: Option<Zone>,
}

#[derive(Clone, Copy)]
pub enum IdType {
    Signed,
    Unsigned,
    Text,
}

impl IdType {
    /// A random id, far from any that the other program's counter will reach.
    pub fn draw(self) -> String {
        match self {
            Self::Signed => rand::random_range(i32::MIN + 1..0).to_string(),
            Self::Unsigned => rand::random_range(u32::MAX / 4 * 3..u32::MAX).to_string(),
            Self::Text => format!("'{}'", hex(rand::random::<[u8; 16]>())),
        }
    }
}
