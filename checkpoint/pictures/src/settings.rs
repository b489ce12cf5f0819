//! What a checkpoint says of its pictures.

/// From a picture to tiles, which the tower takes one at a time, and to the text that stands for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Preprocessing {
    pub sizing: Sizing,
    pub filter: Filter,
    /// The side of the square of pixels that is one token.
    pub token_pixels: usize,
    /// The token whose embedding a tower's row replaces.
    pub token: u32,
    pub markup: Markup,
}

/// All sizes are in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sizing {
    /// The picture is scaled to `longest_edge`, and cut into squares if it may `split`. Then all of it is one more.
    Grid { longest_edge: usize, tile: usize, split: bool },
    /// One tile of whole tokens, with about the picture's shape and an area within these bounds.
    Area { least: usize, most: usize },
    /// One square.
    Square(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

/// How a picture is written in a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Markup {
    /// What a chat template writes for it.
    pub placeholder: &'static str,
    /// The text of [`Preprocessing::token`].
    pub token: &'static str,
    /// Before and after the tokens of the tile that shows the whole picture.
    pub whole: [&'static str; 2],
    /// Before those of a tile of a grid, with `{row}` and `{column}` counted from 1.
    pub tile: &'static str,
}

impl Preprocessing {
    /// No side of a picture may be longer than the other by more than this.
    pub const MAX_ASPECT_RATIO: usize = 200;

    /// The most tokens in one tile.
    pub fn tile_tokens(&self) -> usize {
        match self.sizing {
            Sizing::Grid { tile: side, .. } | Sizing::Square(side) => (side / self.token_pixels).pow(2),
            Sizing::Area { least, most } => {
                // A picture that is scaled up has each side rounded up, and one that is scaled down keeps a whole row.
                let [least, most] = [least, most].map(|area| area.div_ceil(self.token_pixels.pow(2)));
                let row = |tokens: usize| (Self::MAX_ASPECT_RATIO * tokens).isqrt() + 1;
                most.max(row(most)).max(least + 2 * row(least) + 1)
            }
        }
    }
}
