//! What only PostgreSQL has.

use dlock::Error;
use dlock::store::{Change, Interest, Notify, Step};

use crate::database::Database;
use crate::process::{PATIENCE, Process, append, key, remove, update};
use crate::support::{Direction, Kind, Proxy, Server, env, eventually, sql};

fn notifying(notify: Notify, step: Step) -> Step {
    Step { notify, ..step }
}

pub async fn a_waiting_process_learns_of_writes(kind: Kind) {
    let database = Database::create(kind).await;
    let (proxy, url) = Proxy::for_url(&database.url);
    let (waiter, writer) = (Process::new(&url), Process::new(&database.url));
    let touched = |change: &Change| *change == Change::Touched(key("a"));
    waiter.store.set_interest(&key("a"), Interest::Key);
    if kind == Kind::Pgbouncer {
        // Nothing gets through the pooler, so it goes on polling.
        for _poll in 0..3 {
            waiter.hears(touched).await;
        }
        return database.remove().await;
    }

    for _connection in 0..2 {
        waiter.hears(touched).await;
        let alone = writer.write(append("a", "alone")).await;
        writer.step(notifying(Notify::IfQueued, remove("a", &alone))).await;
        let first = writer.write(append("a", "first")).await;
        let second = writer.write(notifying(Notify::Always, append("a", "second"))).await;
        writer.step(notifying(Notify::IfQueued, remove("a", &first))).await;
        writer.step(remove("a", &second)).await;

        let mut heard = Vec::new();
        let hears_both = async || {
            heard.extend(waiter.heard());
            heard.len() >= 2
        };
        eventually("the notifications", PATIENCE, hears_both).await;
        let written = Change::Written(key("a"), second.position, Some(second.version));
        assert_eq!(heard, [written, Change::Removed(key("a"), first.position)]);
        proxy.disconnect();
    }
    database.remove().await;
}

pub async fn a_waiter_in_a_long_queue_watches_only_its_entries(kind: Kind) {
    let database = Database::create(kind).await;
    let (proxy, url) = Proxy::for_url(&database.url);
    let (waiter, writer) = (Process::new(&url), Process::new(&database.url));
    let claim = "x".repeat(500);
    let mut ids = Vec::new();
    for _ in 0..200 {
        ids.push(writer.write(append("a", &claim)).await);
    }
    // A change from before the waiter listened is not missed.
    let renewed = writer.write(update("a", &ids[199], &claim)).await;
    waiter.store.set_interest(&key("a"), Interest::Entries(vec![ids[199].clone()]));
    let written = Change::Written(key("a"), renewed.position, Some(renewed.version));
    waiter.hears(|change| *change == written).await;
    let received = proxy.bytes(Direction::ToClient);
    assert!(received < 200 * claim.len() as u64, "{received} bytes");

    writer.step(notifying(Notify::Always, remove("a", &ids[0]))).await;
    writer.step(notifying(Notify::Always, remove("a", &renewed))).await;
    let removed = Change::Removed(key("a"), renewed.position);
    let is_removal = |change: &Change| {
        assert!([&written, &removed].contains(&change), "{change:?}");
        *change == removed
    };
    waiter.hears(is_removal).await;
    database.remove().await;
}

pub async fn a_database_that_allows_no_connections_is_waited_for(kind: Kind) {
    let database = Database::create(kind).await;
    let allow = async |allowed| {
        let script = format!("ALTER DATABASE {} ALLOW_CONNECTIONS {allowed}", database.name);
        sql(&env::postgres_url(), &script).await
    };
    let process = Process::new(&database.url);
    allow(false).await;
    let error = process.store.exchange(0, &[append("a", "held")]).await.unwrap_err();
    assert!(matches!(&error, Error::Unreachable(why) if why.contains("accepting")), "{error:?}");
    assert!(std::error::Error::source(&error).is_some_and(|source| source.is::<sqlx::Error>()));
    allow(true).await;
    process.write(append("a", "held")).await;
    database.remove().await;
}

pub async fn each_schema_has_its_own_locks(kind: Kind) {
    let database = Database::create(kind).await;
    database.sql(r#"CREATE SCHEMA locks; CREATE SCHEMA "It's""#).await;
    for (parameter, schema) in
        [("locks", "locks"), ("%22It's%22", r#""It's""#), ("public", "public")]
    {
        let process = Process::new(&format!("jdbc:{}?currentSchema={parameter}", database.url));
        process.write(append("a", "held")).await;
        assert_eq!(database.sql(&format!("SELECT FROM {schema}.dlock_records")).await, 1);
    }
    let refusal = Process::new(&format!("{}?currentSchema=absent", database.url)).refusal().await;
    assert!(refusal.contains("schema"), "{refusal}");
    database.remove().await;
}

pub async fn a_default_schema_of_its_own_gives_a_role_no_second_set_of_locks(kind: Kind) {
    let database = Database::create(kind).await;
    let user = &database.name;
    let schemas = format!("CREATE SCHEMA dlock; CREATE SCHEMA AUTHORIZATION {user}");
    database.sql(&schemas).await;
    Process::new(&database.url).write(append("a", "held")).await;
    let refusal = Process::new(&database.user_url()).refusal().await;
    assert!(refusal.contains("the schema dlock") && refusal.contains("currentSchema"), "{refusal}");
    database.remove().await;
}

pub async fn default_privileges_do_not_open_the_tables_to_a_public_api(kind: Kind) {
    let server = Server::start(kind, &[]).await;
    let supabase = "CREATE ROLE anon; ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO anon; \
                    ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO anon";
    sql(&server.url(), supabase).await;
    Process::new(&server.url()).write(append("a", "held")).await;
    let open = "SELECT FROM pg_class WHERE relname LIKE 'dlock%' AND relacl::text LIKE '%anon%'";
    assert_eq!(sql(&server.url(), open).await, 0);
}
