//! The sizes that a picture goes through, and the tiles and the text that it ends as.

use crate::{CHANNELS, Pixels, Preprocessing, Size, Sizing};

/// What becomes of a picture of one size. All its tiles have the same size, and the last shows the whole picture.
#[derive(Clone, Debug)]
pub struct Layout {
    settings: Preprocessing,
    /// It is scaled to each in turn.
    steps: Vec<Size>,
    /// What it is then cut into. Empty if there is only the whole.
    parts: Grid,
    /// In pixels.
    tile: Size,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grid {
    pub columns: usize,
    pub rows: usize,
}

impl Grid {
    pub fn count(self) -> usize {
        self.columns * self.rows
    }

    /// A row and a column for each, row after row.
    fn places(self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.count()).map(move |at| (at / self.columns, at % self.columns))
    }
}

impl Layout {
    pub fn new(settings: Preprocessing, size: Size) -> Self {
        let (steps, parts, tile) = match settings.sizing {
            Sizing::Square(side) => (Vec::new(), Grid::default(), [side; 2]),
            Sizing::Area { least, most } => {
                (Vec::new(), Grid::default(), within_area(size, settings.token_pixels, [least, most]))
            }
            Sizing::Grid { longest_edge, tile, split } => {
                let scaled = with_longest_edge(size, longest_edge, 2);
                let padded = with_longest_edge(scaled, longest_edge.next_multiple_of(tile), tile);
                let parts = Grid { columns: padded[0] / tile, rows: padded[1] / tile };
                match split && parts.count() > 1 {
                    true => (vec![scaled, padded], parts, [tile; 2]),
                    false => (vec![scaled], Grid::default(), [tile; 2]),
                }
            }
        };
        Self { settings, steps, parts, tile }
    }

    pub fn tiles(&self) -> usize {
        self.parts.count() + 1
    }

    /// The tokens of each tile.
    pub fn tile(&self) -> Grid {
        let [columns, rows] = self.tile.map(|side| side / self.settings.token_pixels);
        Grid { columns, rows }
    }

    pub fn tile_bytes(&self) -> usize {
        self.tile().count() * self.settings.token_pixels.pow(2) * CHANNELS
    }

    /// What stands for the picture in a prompt.
    pub fn text(&self) -> String {
        let (markup, mut text) = (self.settings.markup, String::new());
        let tokens = markup.token.repeat(self.tile().count());
        for (row, column) in self.parts.places() {
            let tag =
                markup.tile.replace("{row}", &(row + 1).to_string()).replace("{column}", &(column + 1).to_string());
            text.extend([&*tag, &tokens, if column + 1 == self.parts.columns { "\n" } else { "" }]);
        }
        text.extend([if text.is_empty() { "" } else { "\n" }, markup.whole[0], &tokens, markup.whole[1]]);
        text
    }

    /// The pixels of each tile in turn.
    pub fn cut(&self, picture: Pixels) -> Vec<u8> {
        let (filter, mut bytes) = (self.settings.filter, Vec::with_capacity(self.tiles() * self.tile_bytes()));
        let picture = self.steps.iter().fold(picture, |picture, &size| picture.resize(size, filter));
        // A tower ignores the edge that does not make a whole token.
        let [width, height] = self.tile.map(|side| side - side % self.settings.token_pixels);
        let mut copy = |from: &Pixels, (row, column): (usize, usize)| {
            for line in from.bytes.chunks(from.size[0] * CHANNELS).skip(row * self.tile[1]).take(height) {
                bytes.extend(&line[column * self.tile[0] * CHANNELS..][..width * CHANNELS]);
            }
        };
        self.parts.places().for_each(|place| copy(&picture, place));
        copy(&picture.resize(self.tile, filter), (0, 0));
        bytes
    }
}

/// The other side keeps the shape, and is rounded up to a multiple. The floats round as the reference's do.
fn with_longest_edge([width, height]: Size, longest: usize, multiple: usize) -> Size {
    let (ratio, up) = (width as f64 / height as f64, |side: f64| (side as usize).next_multiple_of(multiple).max(1));
    if width >= height { [longest, up(longest as f64 / ratio)] } else { [up(longest as f64 * ratio), longest] }
}

/// Each side is a multiple of `unit`.
fn within_area(size: Size, unit: usize, bounds: [usize; 2]) -> Size {
    let (unit, [least, most], size) = (unit as f64, bounds.map(|it| it as f64), size.map(|it| it as f64));
    let (area, nearest) = (size[0] * size[1], size.map(|side| (side / unit).round_ties_even()));
    let units = match nearest[0] * nearest[1] * unit * unit {
        rounded if rounded > most => size.map(|side| (side / (area / most).sqrt() / unit).floor()),
        rounded if rounded < least => size.map(|side| (side * (least / area).sqrt() / unit).ceil()),
        _ => nearest,
    };
    units.map(|count| (count.max(1.0) * unit) as usize)
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;
    use crate::{Filter, Markup};

    fn sizing() -> impl Strategy<Value = Sizing> {
        prop_oneof![
            (4..30usize).prop_map(Sizing::Square),
            (1..300usize, 0..900usize).prop_map(|(least, more)| Sizing::Area { least, most: least + more }),
            (1..60usize, 4..20usize, any::<bool>()).prop_map(|(longest_edge, tile, split)| Sizing::Grid {
                longest_edge,
                tile,
                split
            }),
        ]
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(21), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_plain_picture_of_any_shape_gives_the_plain_tiles_that_were_promised(
            sizing in sizing(),
            size in prop::array::uniform2(prop_oneof![1..4usize, 1..=Preprocessing::MAX_ASPECT_RATIO]),
            filter in prop::sample::select(vec![Filter::Bilinear, Filter::Bicubic, Filter::Lanczos]),
        ) {
            let markup = Markup { placeholder: "?", token: "#", whole: ["[", "]"], tile: "{row},{column}" };
            let settings = Preprocessing { sizing, filter, token_pixels: 4, token: 0, markup };
            let (layout, colour) = (Layout::new(settings, size), [0, 100, 255]);
            prop_assert!((1..=settings.tile_tokens()).contains(&layout.tile().count()));
            prop_assert_eq!(layout.text().matches('#').count(), layout.tiles() * layout.tile().count());
            let tiles = layout.cut(Pixels { size, bytes: colour.repeat(size[0] * size[1]) });
            prop_assert_eq!(tiles, colour.repeat(layout.tiles() * layout.tile_bytes() / CHANNELS));
        }
    }
}
