//! The worker process for dlock and for the peers in Rust. Each gets one thread.

use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinSet;

use super::recipes::{self, Recipe};

pub async fn serve(recipe: &str, url: &str) {
    let recipe = recipes::connect(recipe, url).await;
    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    while let Some(order) = orders.next_line().await.unwrap() {
        let (clients, key, keys, millis) = order.split(' ').collect_tuple().unwrap();
        let started = Instant::now();
        let end = started + Duration::from_millis(millis.parse().unwrap());
        let mut running = JoinSet::new();
        for client in 0..clients.parse().unwrap() {
            let key = if keys == "one" { key.to_owned() } else { format!("{key}-{client}") };
            running.spawn(cycle_until(end, recipe.clone(), key));
        }
        let waits = running.join_all().await;
        println!("{} {}", started.elapsed().as_micros(), waits.concat().iter().format(" "));
    }
}

async fn cycle_until(end: Instant, recipe: Arc<dyn Recipe>, key: String) -> Vec<u128> {
    let mut waits = Vec::new();
    while let asked = Instant::now()
        && asked < end
    {
        waits.push((recipe.cycle(&key).await - asked).as_micros());
    }
    waits
}
