//! The claim API and its client, against operator processes and real servers.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod certificates;
mod connections;
mod injected;
mod limits;
mod openapi;
mod outage;
mod preemption;
mod recipes;
mod replicas;
mod site;
mod slots;
mod stores;
