//! One client's paths to the servers that it uses.

use std::net::SocketAddr;
use std::time::Duration;

use crate::plan::Harm;
use crate::support::{Direction, Proxy};

pub struct Network {
    /// One for each server, in their order.
    pub paths: Vec<Proxy>,
}

impl Network {
    pub fn to(servers: &[SocketAddr]) -> Self {
        Self { paths: servers.iter().copied().map(Proxy::start).collect() }
    }

    pub fn set_distance(&self, round_trip: Duration) {
        self.paths.iter().for_each(|path| path.set_distance(round_trip));
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.paths.iter().map(Proxy::address).collect()
    }

    pub fn suffer(&self, harm: Harm) {
        for path in &self.paths {
            match harm {
                Harm::DropRequests => path.black_hole_one_way(Direction::ToServer),
                Harm::DropAnswers => path.black_hole_one_way(Direction::ToClient),
                Harm::Reset => path.cut(),
                _ => path.black_hole(),
            }
        }
    }

    /// What was held back now arrives late, unless it is lost.
    pub fn heal(&self, lose: bool) {
        for path in &self.paths {
            if lose {
                path.disconnect();
            }
            path.heal();
        }
    }
}
