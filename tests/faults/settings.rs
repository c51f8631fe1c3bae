//! What to run, from the environment and the command line.

use std::num::NonZero;
use std::{env, thread};

use crate::support::Store;

/// From this size on, a run does every kind of fault.
const THOROUGH: usize = 30;

pub struct Settings {
    pub stores: Vec<Store>,
    /// At least this many on each backend, as with `grants`.
    pub faults: usize,
    pub grants: usize,
    pub seed: u64,
    /// How many backends run side by side.
    pub at_once: usize,
}

pub fn name(store: Store) -> String {
    format!("{store:?}").to_lowercase()
}

impl Settings {
    /// As in other tests, arguments are filters, here on the names `faults::BACKEND`.
    pub fn read(arguments: &[String]) -> Result<Self, String> {
        let mut stores = Store::ALL.to_vec();
        if let Some(wanted) = variable("DLOCK_FAULTS_ON") {
            let find = |typed: &str| {
                let store = Store::ALL.into_iter().find(|s| name(*s).eq_ignore_ascii_case(typed));
                store.ok_or(format!("no backend {typed}; there are {:?}", Store::ALL.map(name)))
            };
            let wanted = wanted.split([' ', ',']).filter(|word| !word.is_empty()).map(find);
            let wanted = wanted.collect::<Result<Vec<_>, _>>()?;
            if wanted.is_empty() {
                return Err(format!("name a backend; there are {:?}", Store::ALL.map(name)));
            }
            stores.retain(|store| wanted.contains(store));
        }
        let filters: Vec<_> = arguments.iter().filter(|word| !word.starts_with('-')).collect();
        stores.retain(|&store| {
            let test = format!("faults::{}", name(store));
            filters.is_empty() || filters.iter().any(|filter| test.contains(*filter))
        });
        Ok(Self {
            stores,
            faults: number("DLOCK_FAULTS")?.unwrap_or(1).max(1) as usize,
            grants: number("DLOCK_GRANTS")?.unwrap_or(0) as usize,
            at_once: number("DLOCK_FAULTS_AT_ONCE")?.map_or_else(what_fits, |n| n.max(1) as usize),
            seed: number("DLOCK_SEED")?.unwrap_or_else(|| rand::random::<u32>().into()),
        })
    }

    /// Grants keep pace with faults, so that both are spread over the whole run.
    pub fn grants_due(&self, faults: usize) -> usize {
        self.grants * faults.min(self.faults) / self.faults
    }

    pub fn is_thorough(&self) -> bool {
        self.faults >= THOROUGH
    }
}

/// A machine that is short of processor time keeps no short lease, and so makes no progress. One
/// backend's run needs up to a core, and up to two while its servers start or without optimisation.
fn what_fits() -> usize {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    if cfg!(debug_assertions) { (cores / 2).max(1) } else { cores }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn number(name: &str) -> Result<Option<u64>, String> {
    let parse = |text: String| {
        let digits = text.replace([',', '_'], "");
        digits.parse().map_err(|_| format!("{name} must be a whole number, not {text:?}"))
    };
    variable(name).map(parse).transpose()
}
