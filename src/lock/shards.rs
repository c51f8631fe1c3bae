//! The rule that spreads shards evenly over the members of a group.

use std::cmp::Reverse;

/// Returns the member that should hold each shard. `owners[s]` is the index of the member that
/// holds shard `s` now, and an index that names no member counts as `None`.
///
/// The members' counts differ by at most one, and no other such result moves fewer shards. Where
/// there is a choice, the member with the lower index gets the larger share, and a member that has
/// too many keeps its lowest shards.
///
/// # Panics
/// If `members` is 0.
pub fn assign(owners: &[Option<usize>], members: usize) -> Vec<usize> {
    let owners = || owners.iter().map(|owner| owner.filter(|member| *member < members));
    let mut held = vec![0; members];
    owners().flatten().for_each(|member| held[member] += 1);

    // A larger share saves a move only if it goes to a member that already has that many.
    let (share, larger_shares) = (owners().len() / members, owners().len() % members);
    let mut order: Vec<_> = (0..members).collect();
    order.sort_by_key(|member| Reverse(held[*member] > share));
    let mut room = vec![share; members];
    order[..larger_shares].iter().for_each(|member| room[*member] += 1);

    let mut kept = Vec::new();
    for owner in owners() {
        let keeper = owner.filter(|member| room[*member] > 0);
        keeper.into_iter().for_each(|member| room[member] -= 1);
        kept.push(keeper);
    }
    let mut vacancies = (0..members).flat_map(|member| std::iter::repeat_n(member, room[member]));
    kept.into_iter().filter_map(|keeper| keeper.or_else(|| vacancies.next())).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn is_even(assigned: &[usize], members: usize) -> bool {
        let share = assigned.len() / members;
        let count = |member| assigned.iter().filter(|owner| **owner == member).count();
        assigned.iter().all(|owner| *owner < members)
            && (0..members).all(|member| (share..=share + 1).contains(&count(member)))
    }

    fn moves(owners: &[Option<usize>], assigned: &[usize]) -> usize {
        owners.iter().zip(assigned).filter(|(old, new)| **old != Some(**new)).count()
    }

    /// Tries every way to give out the shards.
    fn fewest_moves(owners: &[Option<usize>], members: usize) -> Option<usize> {
        let shards = owners.len() as u32;
        let way = |number: usize| -> Vec<_> {
            (0..shards).map(|shard| number / members.pow(shard) % members).collect()
        };
        let even = (0..members.pow(shards)).map(way).filter(|way| is_even(way, members));
        even.map(|way| moves(owners, &way)).min()
    }

    fn owners(members: usize, shards: usize) -> impl Strategy<Value = Vec<Option<usize>>> {
        prop::collection::vec(prop::option::of(0..members), 0..=shards)
    }

    #[test]
    fn a_new_member_takes_the_highest_shards_of_those_that_have_too_many() {
        assert_eq!(assign(&[None; 6], 2), [0, 0, 0, 1, 1, 1]);
        assert_eq!(assign(&[0, 0, 0, 1, 1, 1].map(Some), 3), [0, 0, 2, 1, 1, 2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_even_result_moves_fewer_shards(owners in owners(5, 6), members in 1..5usize) {
            let assigned = assign(&owners, members);
            prop_assert!(assigned.len() == owners.len() && is_even(&assigned, members));
            prop_assert_eq!(Some(moves(&owners, &assigned)), fewest_moves(&owners, members));
        }

        #[test]
        fn the_result_stays_the_same_while_its_moves_are_made(
            mut owners in owners(12, 60),
            members in 1..12usize,
            is_made in prop::collection::vec(any::<bool>(), 60),
        ) {
            let assigned = assign(&owners, members);
            prop_assert!(assigned.len() == owners.len() && is_even(&assigned, members));
            for shard in (0..owners.len()).filter(|shard| is_made[*shard]) {
                owners[shard] = Some(assigned[shard]);
            }
            prop_assert_eq!(assign(&owners, members), assigned);
        }
    }
}
