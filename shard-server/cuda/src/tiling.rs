//! Divides a step's attention among blocks. Pure arithmetic on the spans: the kernels only follow the lists.

use std::{cmp::Reverse, ops::Range};

use shardfleet_backend::Span;

use crate::params::{HeadGroup, NONE, PREFILL_QUERIES, Split, TILE_KEYS, Tile, WARP_QUERIES};

/// Fewer keys than this are not worth a block and a merge.
const LEAST_SPLIT_KEYS: usize = 2 * TILE_KEYS as usize;

/// Cuts each KV head's query heads into groups that fit a warp.
pub fn head_groups(groups: &[Range<usize>]) -> Vec<HeadGroup> {
    let cut = |(kv_head, heads): (usize, &Range<usize>)| {
        let (kv_head, end) = (kv_head as u32, heads.end as u32);
        let firsts = (heads.start as u32..end).step_by(WARP_QUERIES as usize);
        firsts.map(move |first_head| HeadGroup { kv_head, first_head, heads: WARP_QUERIES.min(end - first_head) })
    };
    groups.iter().enumerate().flat_map(cut).collect()
}

#[derive(Clone, Copy)]
pub struct Tiler {
    /// Tokens in a prefill tile.
    tokens: usize,
    /// Into how many even shares the keys of all decoding rows are cut. Zero splits no row.
    shares: usize,
    causal: bool,
}

/// The most entries that each list can have.
pub struct TileCapacity {
    pub prefill: usize,
    pub decode: usize,
    pub splits: usize,
    pub partials: usize,
}

#[derive(Default)]
pub struct Tiling {
    pub prefill: Vec<Tile>,
    pub decode: Vec<Tile>,
    pub splits: Vec<Split>,
}

impl Tiler {
    pub fn new(groups: &[HeadGroup], multiprocessors: usize, split_kv: bool, causal: bool) -> Self {
        let widest = groups.iter().map(|group| group.heads).max().unwrap_or(1);
        // Three decoding blocks fit on a multiprocessor, and the merge reads a row's partials one after another.
        let shares = if split_kv { (3 * multiprocessors / groups.len()).clamp(4, 128) } else { 0 };
        Self { tokens: (PREFILL_QUERIES / widest) as usize, shares, causal }
    }

    /// A split row has more than a share of keys, so it has fewer than two tiles for each share.
    pub fn room(&self, spans: usize, rows: usize) -> TileCapacity {
        let (prefill, decode) = (spans + rows / self.tokens, spans + self.shares);
        TileCapacity { prefill, decode, splits: spans.min(self.shares), partials: 2 * self.shares }
    }

    /// Tiles `spans`, whose rows follow one another.
    pub fn tile(&self, spans: impl Iterator<Item = Span> + Clone, out: &mut Tiling) {
        out.prefill.clear();
        out.decode.clear();
        out.splits.clear();
        let keys: usize = spans.clone().filter(|span| span.count == 1).map(|span| span.start + 1).sum();
        let share = keys.div_ceil(self.shares.max(1)).next_multiple_of(TILE_KEYS as usize).max(LEAST_SPLIT_KEYS);

        let (mut row, mut next_partial) = (0, 0);
        for Span { slot, start, count, .. } in spans {
            let tile = |skipped: usize, tokens: usize, keys: Range<usize>, partial: u32| Tile {
                slot: slot.0 as u32,
                row: (row + skipped) as u32,
                tokens: tokens as u32,
                position: (start + skipped) as u32,
                key_start: keys.start as u32,
                key_end: keys.end as u32,
                partial,
            };
            let end = start + count;
            if count != 1 {
                out.prefill.extend((0..count).step_by(self.tokens).map(|skipped| {
                    let tokens = self.tokens.min(count - skipped);
                    tile(skipped, tokens, 0..if self.causal { start + skipped + tokens } else { end }, NONE)
                }));
            } else if end <= share {
                out.decode.push(tile(0, 1, 0..end, NONE));
            } else {
                let (first_partial, partials) = (next_partial, end.div_ceil(share) as u32);
                let parts = (0..end).step_by(share).zip(first_partial..);
                out.decode.extend(parts.map(|(first, partial)| tile(0, 1, first..end.min(first + share), partial)));
                out.splits.push(Split { row: row as u32, first_partial, partials });
                next_partial += partials;
            }
            row += count;
        }
        // Longest first, so that the grid does not end on one long block.
        for tiles in [&mut out.prefill, &mut out.decode] {
            tiles.sort_unstable_by_key(|tile| Reverse(tile.key_end - tile.key_start));
        }
    }

    /// Fills the lists of a decoding step to the lengths that any step of `rows` rows fits, as a graph's grids are.
    pub fn pad(&self, rows: usize, tiling: &mut Tiling) {
        let room = self.room(rows, rows);
        assert!(tiling.prefill.is_empty() && tiling.decode.len() <= room.decode && tiling.splits.len() <= room.splits);
        tiling.decode.resize(room.decode, Tile::default());
        tiling.splits.resize(room.splits, Split::default());
    }
}

#[cfg(test)]
mod tests {
    use shardfleet_backend::{Slot, random_bits};

    use super::*;

    #[test]
    fn wide_groups_are_cut_to_fit_a_warp() {
        let groups = head_groups(&[0..2, 2..37]);
        let parts: Vec<_> = groups.iter().map(|group| (group.kv_head, group.first_head, group.heads)).collect();
        assert_eq!(parts, [(0, 0, 2), (1, 2, 16), (1, 18, 16), (1, 34, 3)]);
    }

    #[test]
    fn every_row_sees_each_of_its_keys_once_within_the_room() {
        let mut tiling = Tiling::default();
        for case in 0..300 {
            let random = |salt: usize, below: usize| random_bits(case, salt as u32) as usize % below;
            let tiler = Tiler::new(&head_groups(&[0..1, 1..2 + random(0, 20)]), 1 + random(1, 40), case % 5 != 0, true);
            let span = |slot| {
                let count = if random(10 + slot, 3) == 0 { random(30 + slot, 90) } else { 1 };
                Span {
                    slot: Slot(slot),
                    start: random(50 + slot, 1 << random(70 + slot, 15)),
                    count,
                    outputs: 0,
                    second_segment: None,
                }
            };
            let spans: Vec<_> = (0..1 + random(2, 12)).map(span).collect();
            let rows: Vec<_> = spans.iter().flat_map(|s| (s.start..s.start + s.count).map(|at| (s.slot, at))).collect();
            tiler.tile(spans.iter().copied(), &mut tiling);

            let mut seen = vec![0; rows.len()];
            let mut tiles: Vec<_> = tiling.prefill.iter().chain(&tiling.decode).collect();
            tiles.sort_by_key(|tile| tile.key_start);
            for (tile, token) in tiles.iter().flat_map(|tile| (0..tile.tokens).map(move |token| (tile, token))) {
                let row = (tile.row + token) as usize;
                assert_eq!(rows[row], (Slot(tile.slot as usize), (tile.position + token) as usize));
                assert_eq!((seen[row], tile.key_start % TILE_KEYS), (tile.key_start, 0));
                seen[row] = tile.key_end.min(tile.position + token + 1);
            }
            assert!(rows.iter().zip(seen).all(|(row, seen)| row.1 + 1 == seen as usize));

            let room = tiler.room(spans.len(), rows.len());
            let partials: u32 = tiling.splits.iter().map(|split| split.partials).sum();
            assert_eq!(partials as usize, tiles.iter().filter(|tile| tile.partial != NONE).count());
            assert!(tiling.prefill.len() <= room.prefill && tiling.decode.len() <= room.decode);
            assert!(tiling.splits.len() <= room.splits && partials as usize <= room.partials);
        }
    }
}
