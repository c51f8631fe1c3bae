//! The grant rule: who may hold beside whom.

use super::{Mode, Request};

/// What the present holders leave for others.
#[derive(Clone, Copy, Debug, Default)]
pub struct Occupancy {
    exclusive: usize,
    shared: usize,
    limit: Option<u32>,
}

impl Occupancy {
    /// The occupancy of a lock with these holders.
    pub fn of<'a>(holders: impl IntoIterator<Item = &'a Request>) -> Self {
        holders.into_iter().fold(Self::default(), Self::with)
    }

    /// The occupancy once `request` holds too.
    #[must_use]
    pub fn with(mut self, request: &Request) -> Self {
        match request.mode {
            Mode::Exclusive => self.exclusive += 1,
            Mode::Shared => self.shared += 1,
        }
        // One permit is the default, and does not keep shared holders from each other.
        if request.mode == Mode::Exclusive || request.permits > 1 {
            self.limit = Some(self.limit.map_or(request.permits, |l| l.min(request.permits)));
        }
        self
    }

    /// Whether `request` may hold beside the present holders.
    pub fn admits(&self, request: &Request) -> bool {
        let Self { exclusive, shared, limit } = self.with(request);
        (exclusive == 0 || shared == 0) && limit.is_none_or(|l| exclusive + shared <= l as usize)
    }
}
