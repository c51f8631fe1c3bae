//! Limits the token reviews of each namespace, so that one cannot hold up those of another.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::lock::Instant;

/// How many reviews of one namespace may be under way. The rest wait in that namespace's own queue.
const AT_ONCE: usize = 8;

/// Only tokens with a valid signature are counted, so every namespace here is a real one.
pub struct ReviewBudgets {
    per_minute: NonZeroUsize,
    by_namespace: Mutex<HashMap<String, Arc<ReviewBudget>>>,
}

/// The reviews that one namespace may still ask for. It may use a whole minute's worth at once.
pub struct ReviewBudget {
    pub permits: Semaphore,
    spent: Mutex<Spent>,
}

#[derive(Default)]
struct Spent {
    reviews: f64,
    as_of: Instant,
}

impl ReviewBudgets {
    pub fn new(per_minute: NonZeroUsize) -> Self {
        Self { per_minute, by_namespace: Mutex::default() }
    }

    /// Counts one review for `namespace`, or names the limit that it has reached.
    pub fn spend(&self, namespace: &str, now: Instant) -> Result<Arc<ReviewBudget>, String> {
        let unused = || ReviewBudget { permits: Semaphore::new(AT_ONCE), spent: Mutex::default() };
        let mut budgets = self.by_namespace.lock();
        let budget = budgets.entry(namespace.into()).or_insert_with(|| Arc::new(unused()));
        let mut spent = budget.spent.lock();
        self.replenish(&mut spent, now);
        if spent.reviews + 1.0 > self.per_minute.get() as f64 {
            return Err(format!(
                "namespace {namespace} is at the limit of {} token reviews a minute \
                 (--max-token-reviews-per-namespace)",
                self.per_minute
            ));
        }
        spent.reviews += 1.0;
        Ok(budget.clone())
    }

    /// Forgets the namespaces that have their whole budget, and no review under way.
    pub fn sweep(&self, now: Instant) {
        self.by_namespace.lock().retain(|_, budget| {
            let mut spent = budget.spent.lock();
            self.replenish(&mut spent, now);
            spent.reviews > 0.0 || Arc::strong_count(budget) > 1
        });
    }

    fn replenish(&self, spent: &mut Spent, now: Instant) {
        let earned = (now - spent.as_of).as_secs_f64() * self.per_minute.get() as f64 / 60.0;
        *spent = Spent { reviews: (spent.reviews - earned).max(0.0), as_of: now.max(spent.as_of) };
    }
}

impl ReviewBudget {
    /// Gives back a review that got no answer. Otherwise the retries during an outage of the API
    /// server would leave nothing for when it is back.
    pub fn refund(&self) {
        self.spent.lock().reviews -= 1.0;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_budget_returns_with_time_or_a_refund_and_is_then_forgotten() {
        let budgets = ReviewBudgets::new(NonZeroUsize::new(60).unwrap());
        let at = |seconds| Instant::default() + Duration::from_secs(seconds);
        let allowed = |now| (0..100).filter(|_| budgets.spend("a", now).is_ok()).count();
        assert_eq!(allowed(at(1000)), 60);
        assert_eq!(allowed(at(1005)), 5);
        budgets.spend("a", at(1006)).unwrap().refund();
        budgets.sweep(at(1006));
        assert_eq!(allowed(at(1006)), 1);
        budgets.sweep(at(1066));
        assert!(budgets.by_namespace.lock().is_empty());
    }
}
