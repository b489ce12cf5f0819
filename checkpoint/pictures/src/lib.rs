//! From a picture's file to the tiles that a vision tower takes, as transformers and Pillow make them.
//!
//! [`read_size`] reads only the header. That is enough for a [`Layout`], and so for the cost in tokens. [`decode`] then
//! gives the pixels, which the layout cuts into tiles.

mod file;
mod layout;
mod resize;
mod settings;

pub use file::{Error, MAX_PIXELS, decode, read_size};
pub use layout::{Grid, Layout};
pub use settings::{Filter, Markup, Preprocessing, Sizing};

/// A width and a height.
pub type Size = [usize; 2];

const CHANNELS: usize = 3;

/// Red, green and blue for each pixel, row after row.
pub struct Pixels {
    size: Size,
    bytes: Vec<u8>,
}
