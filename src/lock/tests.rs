//! Properties of the rules, over seeded random histories, and a few short stories.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::fuzz;

const LEASE: Duration = Duration::from_secs(15);

fn seeded() -> Config {
    Config {
        cases: 200,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    }
}

fn context(version: Version) -> Context<'static> {
    let beat = Beat { writer: 1, count: version };
    Context {
        now: WallTime(version),
        beat,
        expired: &[],
        vanished: None,
        paused: false,
        room: usize::MAX,
    }
}

/// A key in a store that numbers its writes.
#[derive(Default)]
struct Lock {
    record: Record,
    version: Version,
}

impl Lock {
    fn write(
        &mut self,
        ops: &[Op],
        adjust: impl FnOnce(Context<'static>) -> Context<'static>,
    ) -> Vec<Result<()>> {
        self.version += 1;
        let decision = decide(&self.record, ops, &adjust(context(self.version)));
        self.store(decision)
    }

    fn store(&mut self, decision: Decision) -> Vec<Result<()>> {
        self.record = match decision.record.claims.is_empty() {
            true => Record::default(),
            false => Record::decode(&decision.record.encode(), self.version).unwrap(),
        };
        decision.answers
    }

    fn apply(&mut self, op: Op) -> Result<()> {
        self.write(&[op], |context| context).remove(0)
    }
}

fn join(id: &str) -> Op {
    Op::Join { request: Arc::new(Request::new(id, id, LEASE)), give_up: false }
}

fn ticket(id: &str) -> Ticket {
    Request::new(id, id, LEASE).ticket
}

#[derive(Clone, Debug)]
enum Action {
    Join { shared: bool, permits: u32, priority: i32, give_up: bool },
    Renew(usize),
    Leave(usize),
    Revoke(usize),
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        4 => (prop::bool::weighted(0.3), 1..4u32, -1..2, prop::bool::weighted(0.2))
            .prop_map(|(shared, permits, priority, give_up)| Action::Join { shared, permits, priority, give_up }),
        2 => any::<usize>().prop_map(Action::Renew),
        3 => any::<usize>().prop_map(Action::Leave),
        1 => any::<usize>().prop_map(Action::Revoke),
    ]
}

type Batch = (Vec<Action>, Vec<bool>, bool);

fn history() -> impl Strategy<Value = Vec<Batch>> {
    let expired = prop::collection::vec(prop::bool::weighted(0.1), 0..6);
    prop::collection::vec(
        (prop::collection::vec(action(), 0..4), expired, prop::bool::weighted(0.15)),
        1..40,
    )
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_history_keeps_the_promises(history in history()) {
        let mut lock = Lock::default();
        let (mut joined, mut highest) = (0usize, 0);
        let mut tokens: HashMap<String, Token> = HashMap::new();
        for (actions, expired, paused) in history {
            let first_new = joined;
            let ops: Vec<Op> = actions.into_iter().map(|action| {
                let earlier = |index: usize| (index % joined.max(1)).to_string();
                match action {
                    Action::Join { shared, permits, priority, give_up } => {
                        let id = joined.to_string();
                        joined += 1;
                        let mode = if shared { Mode::Shared } else { Mode::Exclusive };
                        Op::Join { request: Arc::new(Request { mode, permits, priority, ..Request::new(&id, &id, LEASE) }), give_up }
                    }
                    Action::Renew(index) => {
                        let token = tokens.get(&earlier(index)).copied().unwrap_or(1);
                        Op::Renew { ticket: ticket(&earlier(index)), token, ready: true }
                    }
                    Action::Leave(index) => Op::Leave { ticket: ticket(&earlier(index)), keep_for: None },
                    Action::Revoke(index) => Op::Revoke { holder: earlier(index), reason: String::new() },
                }
            }).collect();
            let before = lock.record.clone();
            lock.version += 1;
            let decision = decide(&before, &ops, &Context { expired: &expired, paused, ..context(lock.version) });
            let granted = decision.grants;
            lock.store(decision);
            let (holders, waiters) = (lock.record.holders(), lock.record.waiters());
            let arrival = |claim: &Claim| claim.id().parse::<usize>().unwrap();

            for holder in holders.iter().map(|claim| &claim.request) {
                prop_assert!(holders.iter().all(|other| other.request.mode == holder.mode), "modes mix");
                let unlimited = holder.mode == Mode::Shared && holder.permits == 1;
                prop_assert!(unlimited || holders.len() <= holder.permits as usize, "too many holders");
            }
            let mut new_grants = 0;
            for holder in holders {
                let token = holder.token().unwrap();
                match tokens.insert(holder.id().to_owned(), token) {
                    Some(earlier) => prop_assert_eq!(earlier, token, "a token changed"),
                    None => {
                        new_grants += 1;
                        prop_assert!(token > highest || holder.request.mode == Mode::Shared, "a token went back");
                        let rank = |claim: &Claim| (-claim.request.priority, arrival(claim));
                        prop_assert!(waiters.iter().all(|waiter| rank(holder) < rank(waiter)), "it jumped the queue");
                        highest = highest.max(token);
                    }
                }
            }
            prop_assert_eq!(granted, new_grants > 0);
            prop_assert!(!(paused && granted), "granted in a pause");
            prop_assert!(paused || granted || !lock.record.can_grant(), "a waiter was forgotten");
            prop_assert!(waiters.is_sorted_by_key(|claim| (-claim.request.priority, arrival(claim))));
            for claim in &lock.record.claims {
                prop_assert!(arrival(claim) >= first_new || before.find(claim.id()).is_some(), "a claim came back");
            }
        }
    }

    #[test]
    fn a_damaged_record_is_never_read(index: prop::sample::Index, flip in 1..=255u8, cut: bool) {
        let mut lock = Lock::default();
        lock.write(&[join("a"), join("b")], |context| context);
        let mut bytes = lock.record.encode();
        let index = index.index(bytes.len());
        if cut { bytes.truncate(index) } else { bytes[index] ^= flip }
        prop_assert!(matches!(Record::decode(&bytes, 1), Err(Error::Corrupt(_))));
    }

    #[test]
    fn any_bytes_with_a_right_checksum_decode_or_are_refused(body in prop::collection::vec(0..6u8, 0..80)) {
        let mut bytes = [&[1], &body[..]].concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        match Record::decode(&bytes, 1) {
            Ok(record) => prop_assert!(!record.claims.is_empty()),
            Err(error) => prop_assert!(matches!(error, Error::Corrupt(_))),
        }
    }

    #[test]
    fn work_stops_before_a_faster_clock_sees_the_lease_end(lease in 1000..3_600_000u64, waited in 0..60_000u64) {
        let (lease, waited) = (Duration::from_millis(lease), Duration::from_millis(waited));
        let deadline = Deadline::new(Instant::default(), &Grant { token: 1, valid_for: waited + lease, lease });
        prop_assert!(deadline.stop_by.0.mul_f64(1.02) < waited + lease);
        prop_assert!(deadline.warn_at < deadline.stop_by);
        prop_assert!(deadline.renew_at + lease / 2 < deadline.warn_at || !waited.is_zero());
    }
}

#[test]
fn format_1_stays_readable() {
    let mut lock = Lock::default();
    lock.write(&[join("a"), join("b")], |context| context);
    let stored: String = lock.record.encode().iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(
        stored,
        "010201610001610001000f0000010001010101010101010001620001620001000f0000010001010100ddf93c5f"
    );
}

#[test]
fn a_claim_expires_a_lease_after_its_beat_was_first_seen() {
    let at = |seconds| Instant(Duration::from_secs(seconds));
    let (mut lock, mut sightings) = (Lock::default(), Sightings::default());
    lock.apply(join("a")).unwrap();
    sightings.see(&lock.record, at(100));
    lock.apply(join("b")).unwrap();
    sightings.see(&lock.record, at(105));
    let expiries = |lock: &Lock, sightings: &Sightings| -> Vec<_> {
        sightings.expiries(&lock.record, at(110), WallTime(u64::MAX)).flatten().collect()
    };
    assert_eq!(expiries(&lock, &sightings), [at(115), at(120)]);
    lock.apply(Op::Renew { ticket: ticket("a"), token: 1, ready: true }).unwrap();
    sightings.see(&lock.record, at(110));
    assert_eq!(expiries(&lock, &sightings), [at(125), at(120)]);
}

#[test]
fn joining_again_with_a_shorter_lease_keeps_the_old_promise() {
    let mut lock = Lock::default();
    lock.apply(join("a")).unwrap();
    lock.apply(Op::Join { request: Arc::new(Request::new("a", "a", MIN_LEASE)), give_up: false })
        .unwrap();
    assert_eq!(lock.record.claims[0].request.lease, LEASE);
}

#[test]
fn a_record_deleted_by_hand_is_put_back_or_else_both_sides_stop() {
    let mut lock = Lock::default();
    lock.write(&[join("a"), join("b")], |context| context);
    let honour = Context { vanished: Some(&lock.record), ..context(5) };

    let restored = decide(&Record::default(), &[join("c")], &honour).record;
    assert_eq!(restored.claims.iter().map(Claim::id).collect::<Vec<_>>(), ["a", "b", "c"]);
    assert_eq!((restored.claims[0].token(), restored.claims[0].check_live()), (Some(1), Ok(())));

    let mut raced = Lock::default();
    raced.apply(join("c")).unwrap();
    let stopped = decide(&raced.record, [], &honour).record;
    assert_eq!(stopped.holders().len(), 2);
    assert!(
        stopped.claims.iter().all(|claim| matches!(claim.check_live(), Err(Error::Revoked(_))))
    );
}

#[test]
fn a_full_queue_refuses_newcomers_and_renews_the_rest() {
    let mut lock = Lock::default();
    lock.apply(join("a")).unwrap();
    let answers = lock.write(&[join("b"), join("a")], |context| Context { room: 0, ..context });
    assert!(matches!(answers[..], [Err(Error::Full(_)), Ok(())]));
}

#[test]
fn fuzzed_keys_keep_name_and_tag_apart() {
    fuzz::values((fuzz::text(), prop::option::of(fuzz::text())), |(name, tag)| {
        match Key::new(Some("team"), &name, tag.as_deref()) {
            Ok(key) => {
                let read = Key::from_stored(key.as_stored());
                assert_eq!((read.name(), read.tag()), (&*format!("team/{name}"), tag.as_deref()));
                assert!(!read.is_heartbeat() && !read.as_stored().contains('\0'));
                fuzz::assert_safe_to_show(read);
            }
            Err(error) => fuzz::assert_safe_to_show(error),
        }
    });
}

#[test]
fn a_fuzzed_record_is_refused_or_can_be_used_and_read_back() {
    let mut lock = Lock::default();
    let heartbeat =
        HeartbeatRef { key: Key::heartbeat("n", "o", LEASE), id: "h".into(), lease: LEASE };
    lock.write(&[join("a"), join("b"), Op::Adopt { ticket: ticket("b"), heartbeat }], |context| {
        context
    });
    let held = lock.record.encode();
    lock.apply(Op::Leave { ticket: ticket("a"), keep_for: Some(LEASE) }).unwrap();
    let kept = lock.record.encode();
    Arc::make_mut(&mut lock.record.claims[1].request)
        .details
        .insert("a".into(), "b".repeat(100_000).into());
    fuzz::checksummed(&[held.clone(), held, kept.clone(), kept, lock.record.encode()], |bytes| {
        let record = match Record::decode(bytes, 1) {
            Ok(record) => record,
            Err(error) => return assert!(matches!(error, Error::Corrupt(_))),
        };
        assert!(!record.claims.is_empty(), "it was read as free");
        assert_eq!(Record::decode(&record.encode(), 2).as_ref(), Ok(&record));
        let (mut sightings, now) = (Sightings::default(), Instant::default());
        sightings.see(&record, now);
        assert_eq!(sightings.expiries(&record, now, WallTime(0)).count(), record.claims.len());
        decide(
            &record,
            &[join("c"), Op::Leave { ticket: ticket("a"), keep_for: Some(LEASE) }],
            &context(2),
        );
        fuzz::assert_safe_to_show(record.queue("b", LEASE, WallTime(0)));
    });
}
