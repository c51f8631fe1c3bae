//! A place for one session, which never hands out one whose last use failed or was cancelled.

use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

use super::Shared;
use super::session::Session;
use crate::lock::{Error, Result};

#[derive(Default)]
pub struct Seat {
    /// A user takes it out, and puts it back after a success.
    pub idle: Option<Box<Session>>,
    /// Connecting has a task of its own, so that it outlasts a caller who is less patient.
    opening: Option<AbortOnDropHandle<Result<Session>>>,
    used: bool,
}

impl Seat {
    pub async fn take(&mut self, shared: &Arc<Shared>) -> Result<Box<Session>> {
        if let Some(mut session) = self.idle.take()
            && !session.was_closed()
        {
            return Ok(session);
        }
        let open = || AbortOnDropHandle::new(tokio::spawn(Session::open(shared.clone(), false)));
        let opened = self.opening.get_or_insert_with(open).await;
        self.opening = None;
        let stopped = |error| Error::Unreachable(format!("connecting to Redis stopped: {error}"));
        opened.map_err(stopped)?.map(Box::new)
    }

    /// True only the first time.
    pub fn first_use(&mut self) -> bool {
        !std::mem::replace(&mut self.used, true)
    }
}
