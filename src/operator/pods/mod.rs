//! What the reconciler knows of pods, and the marks that it puts on them.

mod cache;
mod mark;
mod marking;
mod pod;
mod selector;
mod shard_marks;
mod wire;

pub use cache::{PodChange, PodPresence, Pods};
pub use mark::Mark;
pub use marking::Marking;
pub use pod::{Container, Pod, PodRef};
pub use selector::Selector;
pub use shard_marks::{shard_name, split_shard_name};
pub use wire::WirePod;
