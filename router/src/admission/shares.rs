//! Each key's share of the limit on open requests. Pure.

use std::collections::HashMap;

/// Where keys compete, one may hold this many places for each that it leaves free.
const HELD_PER_FREE: usize = 7;

#[derive(Default)]
pub(super) struct Shares {
    pub open: usize,
    /// By owner. None is zero.
    held: HashMap<u64, usize>,
}

impl Shares {
    /// Takes as many of `wanted` places as `owner` may have, which may be none.
    pub fn take(&mut self, owner: u64, has_rivals: bool, wanted: usize, limit: usize) -> usize {
        let (held, free) = (self.held.get(&owner).copied().unwrap_or(0), limit.saturating_sub(self.open));
        let share = (HELD_PER_FREE * free).saturating_sub(held) / (HELD_PER_FREE + 1);
        let allowed = if has_rivals { share.max(usize::from(held == 0)) } else { free };
        let count = wanted.min(allowed).min(free);
        if count > 0 {
            self.open += count;
            self.held.insert(owner, held + count);
        }
        count
    }

    pub fn give_back(&mut self, owner: u64, count: usize) {
        self.open -= count;
        let held = self.held.remove(&owner).expect("the owner holds places") - count;
        self.held.extend((held > 0).then_some((owner, held)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_is_never_passed() {
        let mut shares = Shares::default();
        assert_eq!([3, 100, 1].map(|wanted| shares.take(0, false, wanted, 10)), [3, 7, 0]);
        shares.give_back(0, 10);
        assert!(shares.held.is_empty());
    }

    #[test]
    fn a_flood_leaves_room_for_other_keys() {
        for limit in 2..300 {
            let mut shares = Shares::default();
            while shares.take(1, true, 1, limit) > 0 {}
            assert!(shares.open >= limit * 7 / 8, "{limit}");
            assert_eq!(shares.take(2, true, 1, limit), 1, "{limit}");
        }
    }
}
