//! Messages between `dlock`, the watchdog and the command's process. Either end sees the other die.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, recv, send, socketpair};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::agent::reentry::HeldLock;
use crate::agent::signals::ReceivedSignal;
use crate::client::MAX_LOCKS_TOGETHER;

/// Large enough for the most locks, each with the longest name, tag and holder name.
const MAX_MESSAGE_BYTES: usize = MAX_LOCKS_TOGETHER * 1152;

/// What `dlock` tells the watchdog.
#[derive(Serialize, Deserialize)]
pub enum WatchdogRequest {
    /// When to send SIGTERM and SIGKILL, as times since boot.
    Deadline {
        warn_at: Duration,
        kill_at: Duration,
    },
    Start(Vec<HeldLock>),
    Signal(ReceivedSignal),
}

/// What the watchdog tells `dlock`.
#[derive(Serialize, Deserialize)]
pub enum WatchdogReport {
    /// A message for the user. The watchdog does not print it, because a write to a full pipe could
    /// block past the deadline.
    Notice(String),
    /// The watchdog's last message. With `survivors`, part of the tree may still be running.
    Ended { ended: Ended, survivors: bool },
}

/// Why the tree came to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ended {
    /// The command ended in time, with this status as a shell gives it.
    Exited(u8),
    /// The deadline came first.
    Stopped,
}

pub struct Channel(OwnedFd);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        Ok((Self(one), Self(other)))
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    /// Sends a message, and fails rather than block.
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
        send(self.0.as_raw_fd(), &bytes, MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL)?;
        Ok(())
    }

    /// The next message, or none if the other end is gone.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<T>> {
        self.receive_with(MsgFlags::empty())
    }

    /// Like `receive`, but it fails rather than block.
    pub fn try_receive<T: DeserializeOwned>(&self) -> io::Result<Option<T>> {
        self.receive_with(MsgFlags::MSG_DONTWAIT)
    }

    fn receive_with<T: DeserializeOwned>(&self, flags: MsgFlags) -> io::Result<Option<T>> {
        let mut bytes = [0; MAX_MESSAGE_BYTES];
        loop {
            return match recv(self.0.as_raw_fd(), &mut bytes, flags) {
                // ECONNRESET means that the other end closed with messages unread. The messages
                // that it sent before closing can still be received.
                Err(nix::Error::ECONNRESET | nix::Error::EINTR) => continue,
                Err(error) => Err(error.into()),
                Ok(0) => Ok(None),
                Ok(length) => {
                    postcard::from_bytes(&bytes[..length]).map(Some).map_err(io::Error::other)
                }
            };
        }
    }
}
