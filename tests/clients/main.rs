//! The Python, Java and Go clients, through their drivers, on real servers. See README.md here.

#[path = "../support/mod.rs"]
mod support;

mod candidate;
mod counter;
mod driver;
mod elections;
mod scenarios;
mod site;
mod transfers;
mod user;
