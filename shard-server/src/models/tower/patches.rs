//! What the host makes of a tile for its tower: each patch's values, its position, and its turns.

use std::ops::Range;

use shardfleet_checkpoint::TowerSpec;

/// A picture, or a part of one. Its size is in tokens.
#[derive(Clone)]
pub struct Tile {
    pub columns: usize,
    pub rows: usize,
    /// Red, green and blue for each pixel, row after row.
    pub pixels: bytes::Bytes,
}

impl Tile {
    pub fn tokens(&self) -> usize {
        self.columns * self.rows
    }
}

/// A tile's patches, in an order in which those of each token are together.
pub struct Patches<'a> {
    pub spec: &'a TowerSpec,
    pub tile: &'a Tile,
}

impl Patches<'_> {
    /// The row and the column of each of these.
    fn places(&self, patches: Range<usize>) -> impl Iterator<Item = [usize; 2]> {
        let (merge, columns) = (self.spec.merge, self.tile.columns);
        patches.map(move |patch| {
            let (token, within) = (patch / (merge * merge), patch % (merge * merge));
            [token / columns * merge + within / merge, token % columns * merge + within % merge]
        })
    }

    /// Appends `[patch, colour, frame, y, x]`.
    pub fn values(&self, patches: Range<usize>, out: &mut Vec<f32>) {
        let &TowerSpec { patch_size: side, merge, frames, normalization, .. } = self.spec;
        let (pixels, width) = (self.tile.pixels.as_chunks::<3>().0, self.tile.columns * merge * side);
        for [row, column] in self.places(patches) {
            for (colour, [scale, shift]) in normalization.into_iter().enumerate() {
                let first = out.len();
                for y in row * side..(row + 1) * side {
                    let line = &pixels[y * width + column * side..][..side];
                    out.extend(line.iter().map(|pixel| f32::from(pixel[colour]) * scale + shift));
                }
                (1..frames.unwrap_or(1)).for_each(|_| out.extend_from_within(first..first + side * side));
            }
        }
    }

    /// Appends for each patch `bias` plus the `table` at its place, with the table's corners on the tile's.
    pub fn positions(&self, patches: Range<usize>, [table, bias]: [&[f32]; 2], out: &mut Vec<f32>) {
        let (side, width) = (self.spec.position_side, bias.len());
        let taps = |index: usize, tokens: usize| {
            let at = (index * (side - 1)) as f32 / (tokens * self.spec.merge - 1).max(1) as f32;
            [(at as usize, 1.0 - at.fract()), ((at as usize + 1).min(side - 1), at.fract())]
        };
        for [row, column] in self.places(patches) {
            let first = out.len();
            out.extend_from_slice(bias);
            for (y, down) in taps(row, self.tile.rows) {
                for (x, across) in taps(column, self.tile.columns).into_iter().filter(|tap| down * tap.1 > 0.0) {
                    let entry = &table[(y * side + x) * width..][..width];
                    out[first..].iter_mut().zip(entry).for_each(|(sum, value)| *sum += down * across * value);
                }
            }
        }
    }

    /// `[patch, cosines then sines]`. Half of a head's pairs turn by the row, and half by the column.
    pub fn turns(&self, theta: f64) -> Vec<f32> {
        let pairs = self.spec.head_dim() / 4;
        let frequencies: Vec<f32> = (0..pairs).map(|pair| theta.powf(-(pair as f64) / pairs as f64) as f32).collect();
        let turns_at = |index| frequencies.iter().map(|frequency| (index as f32 * frequency).sin_cos()).collect();
        let table: Vec<Vec<_>> = (0..self.tile.rows.max(self.tile.columns) * self.spec.merge).map(turns_at).collect();
        let mut out = Vec::new();
        for [row, column] in self.places(0..self.tile.tokens() * self.spec.patches()) {
            let turns = table[row].iter().chain(&table[column]);
            out.extend(turns.clone().map(|(_, cosine)| cosine).chain(turns.map(|(sine, _)| sine)));
        }
        out
    }
}
