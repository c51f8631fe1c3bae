//! What it takes to keep locks in a backend that dlock does not know.
//!
//! Implement [`Store`], and give it to [`Client::from_store`](crate::Client::from_store).
//! `docs/adding-a-store.md` goes through the steps.

pub use crate::lock::Version;
pub use crate::store::{
    Action, Capabilities, Change, ChangeFeed, ChangeSink, Content, Entry, EntryId, Epoch,
    ExchangeResult, Health, Interest, Lifetime, Move, Notify, Outcome, Read, Step, Store, Value,
};
