//! A process has one connection, and replaces it only if it is dead.

use std::time::Duration;

use dlock::store::{Change, Interest, Read, Store};
use tokio::time::timeout;

use crate::site::{Site, holders};

const GIVE_UP: Duration = Duration::from_millis(300);

#[tokio::test]
async fn requests_and_watches_share_one_connection_which_is_replaced_when_it_hangs() {
    let site = Site::new().await;
    let (other, (waiter, proxy), key) = (site.process(), site.process_behind_proxy(), &site.key);
    let (holder, own) = (other.append("holder").await, waiter.append("waiter").await);
    waiter.store.set_interest(key, Interest::Key);
    waiter.hears(Change::Touched(key.clone())).await;
    let own = waiter.renew(&own, "waiter").await;
    waiter.hears(Change::Written(key.clone(), own.position, Some(own.version))).await;
    assert_eq!(proxy.connections(), 1);

    proxy.hang_existing();
    other.remove(&holder).await;
    timeout(GIVE_UP, waiter.try_read(Read::ALL)).await.unwrap_err();
    assert_eq!(holders(&waiter.read(Read::ALL).await), ["waiter"]);
    waiter.hears(Change::Removed(key.clone(), holder.position)).await;
}
