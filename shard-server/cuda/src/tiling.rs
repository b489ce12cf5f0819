//! Divides a step's attention among blocks. Pure arithmetic on the spans: the kernels only follow the lists.
//!
//! A tile is cut only where a segment ends, so no division changes a bit of the result.

use std::{cmp::Reverse, ops::Range};

use shardfleet_backend::Span;

use crate::params::{HeadGroup, NONE, SEGMENT_KEYS, Split, TILE_KEYS, Tile, WARP_QUERIES};

const SEGMENT: usize = SEGMENT_KEYS as usize;
/// More keys than any sequence has, and few enough to add to a position.
pub const EVERY_KEY: usize = 1 << 30;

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
    pub tokens: usize,
    /// How many tiles fill the GPU. Zero splits none.
    pub shares: usize,
    /// How many partial results there is room for.
    pub partials: usize,
    /// Whether segments must be folded from left to right, so that only a row's first tile may fold its own.
    pub in_order: bool,
    pub causal: bool,
    /// How many keys a query sees before its own.
    pub keys_behind: usize,
}

/// The most entries that each list can have.
pub struct TileCapacity {
    pub prefill: usize,
    pub decode: usize,
    pub splits: usize,
}

#[derive(Default)]
pub struct Tiling {
    pub prefill: Vec<Tile>,
    pub decode: Vec<Tile>,
    pub splits: Vec<Split>,
}

/// The start of a tile's first segment.
fn origin(tile: &Tile) -> usize {
    tile.key_start as usize / SEGMENT * SEGMENT
}

impl Tiler {
    /// Each cut follows a whole share of keys, so a list has fewer cuts than shares.
    pub fn room(&self, spans: usize, rows: usize) -> TileCapacity {
        let (prefill, decode) = (spans + rows / self.tokens + self.shares, spans + self.shares);
        TileCapacity { prefill, decode, splits: rows.min(self.shares * (1 + self.tokens)) }
    }

    /// Tiles `spans`, whose rows follow one another.
    pub fn tile(&self, spans: impl Iterator<Item = Span>, out: &mut Tiling) {
        let Tiling { prefill, decode, splits } = out;
        prefill.clear();
        decode.clear();
        splits.clear();
        let mut row = 0;
        for Span { slot, start, count, bidirectional, .. } in spans {
            let keys_ahead = if self.causal { EVERY_KEY * usize::from(bidirectional) } else { self.keys_behind };
            let tile = |skipped: usize| {
                let (position, tokens) = (start + skipped, self.tokens.min(count - skipped));
                Tile {
                    slot: slot.0 as u32,
                    row: (row + skipped) as u32,
                    tokens: tokens as u32,
                    position: position as u32,
                    key_start: position.saturating_sub(self.keys_behind) as u32 / TILE_KEYS * TILE_KEYS,
                    key_end: (start + count).min(position + tokens + keys_ahead) as u32,
                    keys_ahead: keys_ahead as u32,
                    partial: NONE,
                    folds: 1,
                }
            };
            if count == 1 { &mut *decode } else { &mut *prefill }.extend((0..count).step_by(self.tokens).map(tile));
            row += count;
        }
        let used = self.split(decode, SEGMENT, 0, splits);
        // A prompt has tiles enough, unless it is a short chunk on a long prefix.
        if 2 * prefill.len() <= self.shares {
            self.split(prefill, 2 * SEGMENT, used, splits);
        }
        // Longest first, so that the grid does not end on one long block.
        for tiles in [prefill, decode] {
            tiles.sort_unstable_by_key(|tile| Reverse(tile.key_end - tile.key_start));
        }
    }

    /// Cuts the tiles that have more than a share of the keys. Partial results go from `next` on, and it gives their end.
    fn split(&self, tiles: &mut Vec<Tile>, least_share: usize, mut next: usize, splits: &mut Vec<Split>) -> usize {
        let keys: usize = tiles.iter().map(|tile| tile.key_end as usize - origin(tile)).sum();
        let share = keys.div_ceil(self.shares.max(1)).next_multiple_of(SEGMENT).max(least_share);
        for index in 0..tiles.len() {
            let whole = tiles[index];
            let (tokens, end) = (whole.tokens as usize, whole.key_end as usize);
            let keys_a_partial = if self.in_order { SEGMENT } else { share };
            let partials_from = |first: usize| 1 + (end - first).div_ceil(keys_a_partial);
            // Where room is short, the first tile takes more of the keys.
            let mut cuts = (origin(&whole) + share..end).step_by(share);
            let Some(first_cut) = cuts.find(|&cut| next + tokens * partials_from(cut) <= self.partials) else {
                continue;
            };
            tiles[index] = Tile { key_end: first_cut as u32, partial: next as u32, ..whole };
            tiles.extend((first_cut..end).step_by(share).map(|first| Tile {
                key_start: first as u32,
                key_end: end.min(first + share) as u32,
                partial: (next + tokens * (1 + (first - first_cut) / keys_a_partial)) as u32,
                folds: (!self.in_order).into(),
                ..whole
            }));
            let partials = partials_from(first_cut);
            splits.extend((0..whole.tokens).map(|token| Split {
                row: whole.row + token,
                first_partial: next as u32 + token,
                partials: partials as u32,
                stride: whole.tokens,
            }));
            next += tokens * partials;
        }
        next
    }

    /// Fills the lists of a decoding step to the lengths that any step of `rows` rows fits, as a graph's grids are.
    pub fn pad(&self, rows: usize, tiling: &mut Tiling) {
        let (tiles, splits) = (rows + self.shares, rows.min(self.shares));
        assert!(tiling.prefill.is_empty() && tiling.decode.len() <= tiles && tiling.splits.len() <= splits);
        tiling.decode.resize(tiles, Tile::default());
        tiling.splits.resize(splits, Split::default());
    }
}

#[cfg(test)]
mod tests {
    use shardfleet_backend::{Slot, random_bits};

    use super::*;

    const TILER: Tiler =
        Tiler { tokens: 16, shares: 49, partials: 10_000, in_order: true, causal: true, keys_behind: 1 << 30 };

    fn span(slot: usize, start: usize, count: usize) -> Span {
        Span::new(Slot(slot), start, count, 0)
    }

    fn tiled(tiler: Tiler, spans: &[Span]) -> Tiling {
        let mut tiling = Tiling::default();
        tiler.tile(spans.iter().copied(), &mut tiling);
        tiling
    }

    #[test]
    fn wide_groups_are_cut_to_fit_a_warp() {
        let groups = head_groups(&[0..2, 2..37]);
        let parts: Vec<_> = groups.iter().map(|group| (group.kv_head, group.first_head, group.heads)).collect();
        assert_eq!(parts, [(0, 0, 2), (1, 2, 16), (1, 18, 16), (1, 34, 3)]);
    }

    #[test]
    fn a_short_chunk_on_a_long_prefix_is_split_and_a_whole_prompt_is_not() {
        assert!((40..=49).contains(&tiled(TILER, &[span(0, 32_000, 16)]).prefill.len()));
        assert!(tiled(TILER, &[span(0, 0, 1024)]).splits.is_empty());
    }

    #[test]
    fn every_tile_lies_within_the_window() {
        let tiles = tiled(Tiler { keys_behind: 4095, ..TILER }, &[span(0, 100_000, 1)]).decode;
        assert!(tiles.len() >= 16 && tiles.iter().all(|tile| tile.key_start + TILE_KEYS > 100_000 - 4095));
    }

    #[test]
    fn every_row_sees_each_of_its_keys_once_and_its_partials_in_order_within_the_room() {
        for case in 0..400 {
            let random = |salt: usize, below: usize| random_bits(case, salt as u32) as usize % below;
            let tiler = Tiler {
                tokens: 1 + random(0, 20),
                shares: random(1, 60),
                partials: random(2, 1 << random(3, 12)),
                in_order: case % 4 != 0,
                keys_behind: 1 << random(4, 20),
                causal: true,
            };
            let count = |slot| if random(10 + slot, 3) == 0 { random(30 + slot, 90) } else { 1 };
            let spans: Vec<_> = (0..1 + random(5, 12))
                .map(|slot| span(slot, random(50 + slot, 1 << random(70 + slot, 15)), count(slot)))
                .collect();
            let rows: Vec<_> = spans.iter().flat_map(|s| (s.start..s.start + s.count).map(|at| (s.slot, at))).collect();
            let tiling = tiled(tiler, &spans);

            let (mut seen, mut written) = (vec![None; rows.len()], vec![Vec::new(); rows.len()]);
            let mut tiles: Vec<_> = tiling.prefill.iter().chain(&tiling.decode).collect();
            tiles.sort_by_key(|tile| tile.key_start);
            for (tile, token) in tiles.iter().flat_map(|tile| (0..tile.tokens).map(move |token| (tile, token))) {
                let (row, position) = ((tile.row + token) as usize, (tile.position + token) as usize);
                assert_eq!((rows[row], tile.key_start % TILE_KEYS), ((Slot(tile.slot as usize), position), 0));
                match seen[row].replace(tile.key_end) {
                    None => assert!(
                        tile.key_start as usize <= position.saturating_sub(tiler.keys_behind) && tile.folds == 1
                    ),
                    Some(end) => {
                        assert!(end == tile.key_start && end % SEGMENT_KEYS == 0 && (tile.folds == 0) == tiler.in_order)
                    }
                }
                let results = if tile.folds == 1 { 1 } else { (tile.key_end - tile.key_start).div_ceil(SEGMENT_KEYS) };
                written[row].extend(
                    (0..results).filter(|_| tile.partial != NONE).map(|it| tile.partial + it * tile.tokens + token),
                );
            }
            assert!(rows.iter().zip(seen).all(|(row, seen)| row.1 < seen.unwrap() as usize));

            let mut merged = vec![Vec::new(); rows.len()];
            for split in &tiling.splits {
                merged[split.row as usize]
                    .extend((0..split.partials).map(|it| split.first_partial + it * split.stride));
            }
            assert_eq!(merged, written);
            let mut all = written.concat();
            all.sort_unstable();
            assert!(all.len() <= tiler.partials && all.iter().copied().eq(0..all.len() as u32));
            let room = tiler.room(spans.len(), rows.len());
            assert!(tiling.prefill.len() <= room.prefill && tiling.decode.len() <= room.decode);
            assert!(tiling.splits.len() <= room.splits);
        }
    }
}
