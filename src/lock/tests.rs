//! Properties of the rules and of the stored formats, over seeded random input.

use std::cmp::Reverse;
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

/// A holder "a" with the token 1, and a waiter "b", as the first release wrote them.
const FORMAT_1: &str =
    "010201610001610001000f0000010001010101010101010001620001620001000f0000010001010100ddf93c5f";

fn bytes(hex: &str) -> Vec<u8> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

fn stored(ending: Option<Ending>) -> StoredClaim {
    let holding = Holding { token: 7, since: WallTime(1), ready: true, ending };
    let request = Request::new("a", "a", LEASE).into();
    Claim { holding: Some(holding.into()), ..Claim::new(request, WallTime(2)) }.into()
}

fn queue() -> impl Strategy<Value = Vec<Request>> {
    let request = |(shared, permits)| Request {
        mode: if shared { ClaimMode::Shared } else { ClaimMode::Exclusive },
        permits,
        ..Request::new("any", "any", LEASE)
    };
    prop::collection::vec((any::<bool>(), 1..4u32).prop_map(request), 1..9)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn those_admitted_tolerate_each_other(queue in queue()) {
        let holders = &queue[..admitted(&queue)];
        prop_assert!(!holders.is_empty());
        for holder in holders {
            prop_assert!(holders.iter().all(|other| other.mode == holder.mode), "modes mix");
            let unlimited = holder.mode == ClaimMode::Shared && holder.permits == 1;
            prop_assert!(unlimited || holders.len() <= holder.permits as usize, "too many holders");
        }
    }

    #[test]
    fn nobody_who_leaves_takes_a_grant_back(mut queue in queue(), leaving: prop::sample::Index) {
        let (before, leaving) = (admitted(&queue), leaving.index(queue.len()));
        queue.remove(leaving);
        prop_assert!(admitted(&queue) >= before - usize::from(leaving < before));
    }

    #[test]
    fn those_in_the_way_are_enough_to_keep_a_waiter_out(queue in queue()) {
        for index in admitted(&queue)..queue.len() {
            let range = in_the_way(&queue[index], queue[..index].iter().rev());
            let rest = &queue[index - range.end..index - range.start];
            prop_assert!(admitted(rest.iter().chain([&queue[index]])) <= rest.len());
        }
    }

    #[test]
    fn sending_those_out_of_turn_back_makes_the_queue_fair(
        ranks in prop::collection::vec((-1..2, 0..100u64), 0..9),
        outdated in 0..3usize,
    ) {
        let rank = |(priority, arrival)| Rank { priority: Reverse(priority), arrival };
        let ranks: Vec<_> = ranks.into_iter().map(rank).collect();
        let late = out_of_turn(&ranks, outdated);
        let stay: Vec<_> = (0..ranks.len()).filter(|index| !late.contains(index)).collect();
        prop_assert!(stay.iter().all(|index| *index >= outdated));
        prop_assert!(stay.iter().chain(&late).is_sorted_by_key(|index| ranks[*index]));
        prop_assert!(late.is_empty() || outdated > 0 || !ranks.is_sorted());
    }

    #[test]
    fn a_damaged_claim_is_never_read(index: prop::sample::Index, flip in 1..=255u8, cut: bool) {
        for mut bytes in [stored(None).encode(), bytes(FORMAT_1)] {
            let index = index.index(bytes.len());
            if cut { bytes.truncate(index) } else { bytes[index] ^= flip }
            prop_assert!(matches!(StoredClaim::decode(&bytes), Err(Error::Corrupt(_))));
            prop_assert!(matches!(format1::decode(&bytes, 1), Err(Error::Corrupt(_))));
        }
    }

    #[test]
    fn work_stops_before_a_faster_clock_sees_the_lease_end(lease in 1000..3_600_000u64, waited in 0..60_000u64) {
        let (lease, waited) = (Duration::from_millis(lease), Duration::from_millis(waited));
        let deadline = Deadline::new(Instant::default(), &Grant { token: 1, slot: None, valid_for: waited + lease, lease });
        prop_assert!(deadline.stop_by.0.mul_f64(1.02) < waited + lease);
        prop_assert!(deadline.warn_at < deadline.stop_by);
        prop_assert!(deadline.renew_at + lease / 2 < deadline.warn_at || !waited.is_zero());
    }
}

#[test]
fn preemption_revokes_the_fewest_and_lowest_holders_that_may_be_revoked() {
    let request = |priority| Request { priority, permits: 3, ..Request::new("a", "a", LEASE) };
    let holder =
        |priority, ending| Claim { request: request(priority).into(), ..stored(ending).claim };
    let [low, middle, high] = [0, 1, 5].map(|priority| holder(priority, None));
    let revoked = holder(0, Some(Ending::Revoked("stuck".into())));
    let promised = Request { hold_for: Some(LEASE), ..request(0) };
    let promised = Claim { request: promised.into(), ..low.clone() };
    for (holders, waiter, expected) in [
        ([&middle, &low, &high], request(2), &[1][..]),
        ([&low, &low, &high], request(2), &[1]),
        ([&low, &low, &low], request(0), &[]),
        ([&low, &revoked, &low], request(2), &[]),
        ([&promised, &middle, &high], request(2), &[1]),
        ([&low, &middle, &low], Request { permits: 1, ..request(2) }, &[1, 0, 2]),
        ([&low, &middle, &high], Request { permits: 1, ..request(2) }, &[]),
    ] {
        assert_eq!(preempted(&holders, &waiter), expected, "{holders:?}");
    }
}

#[test]
fn format_1_stays_readable() {
    let claims = format1::decode(&bytes(FORMAT_1), 9).unwrap();
    let read: Vec<_> = claims.iter().map(|claim| (&*claim.request, claim.token())).collect();
    let [a, b] = ["a", "b"].map(|id| Request::new(id, id, LEASE));
    assert_eq!(read, [(&a, Some(1)), (&b, None)]);

    // The write that made a grant stored no token, since its own version was the token.
    let mut granting =
        bytes(&FORMAT_1[..FORMAT_1.len() - 8].replace("0101010101010101", "01010101000101"));
    granting.extend(crc32fast::hash(&granting).to_le_bytes());
    assert_eq!(format1::decode(&granting, 9).unwrap()[0].token(), Some(9));
}

#[test]
fn format_2_stays_as_it_is() {
    let hex: String = stored(None).encode().iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(&hex[..hex.len() - 8], "0201610001610001000f00000000010002010701010000000000");
    assert_eq!(StoredClaim::decode(&bytes(&hex)), Ok(stored(None)));
}

#[test]
fn an_impossible_lease_is_damage() {
    let mut claim = stored(None);
    claim.claim.request = Request::new("a", "a", Duration::MAX).into();
    assert!(matches!(StoredClaim::decode(&claim.encode()), Err(Error::Corrupt(_))));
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
fn a_fuzzed_claim_is_refused_or_can_be_shown_and_read_back() {
    let endings = [None, Some(Ending::KeptUntil(WallTime(3))), Some(Ending::Revoked("why".into()))];
    let mut samples = endings.map(|ending| stored(ending).encode()).to_vec();
    samples.push(bytes(FORMAT_1));
    fuzz::checksummed(&samples, |bytes| {
        let new = StoredClaim::decode(bytes).map(|stored| vec![stored.claim]);
        let claims = match new.or_else(|_| format1::decode(bytes, 1)) {
            Ok(claims) => claims,
            Err(error) => return assert!(matches!(error, Error::Corrupt(_))),
        };
        assert!(!claims.is_empty(), "it was read as free");
        for stored in claims.iter().cloned().map(StoredClaim::from) {
            assert_eq!(StoredClaim::decode(&stored.encode()), Ok(stored));
        }
        fuzz::assert_safe_to_show(Record { claims }.queue("b", LEASE, WallTime(0)));
    });
}
