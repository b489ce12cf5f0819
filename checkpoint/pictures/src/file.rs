//! Reads a picture as a viewer shows it: upright, and on white.

use std::io::Cursor;

use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, metadata::Orientation};

use crate::{CHANNELS, Pixels, Preprocessing, Size};

/// A phone's photo of 50 megapixels fits.
pub const MAX_PIXELS: usize = 1 << 26;
/// Four channels of 16 bits.
const MAX_PIXEL_BYTES: usize = 8;

/// Each completes a sentence that starts with the picture's name.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("is not a PNG, JPEG, WebP or GIF file: save it as one of those")]
    Format,
    #[error("has {} by {} pixels, but at most {MAX_PIXELS} are allowed: scale it down", .0[0], .0[1])]
    TooLarge(Size),
    #[error(
        "has {} by {} pixels, but a side must have at least 1, and at most {} times as many as the other: crop it",
        .0[0], .0[1], Preprocessing::MAX_ASPECT_RATIO
    )]
    TooNarrow(Size),
    #[error("cannot be decoded: {0}")]
    Broken(#[from] ImageError),
    #[error("cannot be decoded: the file ends too soon")]
    CutShort,
}

/// Upright, from the header alone.
pub fn read_size(file: &[u8]) -> Result<Size, Error> {
    open(file).map(|(_, _, size)| size)
}

/// Of an animation, the first frame.
pub fn decode(file: &[u8]) -> Result<Pixels, Error> {
    let (decoder, orientation, size) = open(file)?;
    if is_cut_short(file) {
        return Err(Error::CutShort);
    }
    let image = DynamicImage::from_decoder(decoder)?;
    let (color, width, height) = (image.color(), image.width(), image.height());
    let bytes = match (color.bytes_per_pixel() > color.channel_count(), color.has_alpha()) {
        // Pillow keeps the high byte, where the library would round.
        (true, _) => on_white(&image.into_rgba16(), |value| u32::from(value >> 8)),
        (false, true) => on_white(&image.into_rgba8(), u32::from),
        (false, false) => image.into_rgb8().into_raw(),
    };
    let mut image = DynamicImage::from(image::RgbImage::from_raw(width, height, bytes).expect("it has every pixel"));
    image.apply_orientation(orientation);
    Ok(Pixels { size, bytes: image.into_bytes() })
}

fn open(file: &[u8]) -> Result<(impl ImageDecoder, Orientation, Size), Error> {
    let format = image::guess_format(file).ok().filter(ImageFormat::reading_enabled).ok_or(Error::Format)?;
    let (mut reader, mut limits) = (ImageReader::with_format(Cursor::new(file), format), Limits::default());
    limits.max_alloc = Some((MAX_PIXELS * MAX_PIXEL_BYTES) as u64);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    let mut size = <[u32; 2]>::from(decoder.dimensions()).map(|side| side as usize);
    let (short, long) = (size[0].min(size[1]), size[0].max(size[1]));
    if short.saturating_mul(long) > MAX_PIXELS {
        return Err(Error::TooLarge(size));
    }
    if short == 0 || long > short * Preprocessing::MAX_ASPECT_RATIO {
        return Err(Error::TooNarrow(size));
    }
    let orientation = decoder.orientation()?;
    // The last four of EXIF's eight turn it by a quarter.
    if orientation.to_exif() > 4 {
        size.reverse();
    }
    Ok((decoder, orientation, size))
}

/// `image` would fill the rest of such a JPEG with grey. A whole one may have a phone's own data after its end marker.
fn is_cut_short(file: &[u8]) -> bool {
    const MARKERS: [[u8; 2]; 2] = [[0xff, 0xd8], [0xff, 0xd9]];
    file.starts_with(&MARKERS[0]) && !file.ends_with(&MARKERS[1]) && {
        let mut decoder = zune_jpeg::JpegDecoder::new(Cursor::new(file));
        decoder.set_incremental_mode(true);
        decoder.decode().is_err_and(|error| error.is_recoverable_eof())
    }
}

fn on_white<T: Copy>(rgba: &[T], byte: impl Fn(T) -> u32) -> Vec<u8> {
    let mut rgb = Vec::with_capacity(rgba.len() / 4 * CHANNELS);
    for &[red, green, blue, alpha] in rgba.as_chunks().0 {
        let alpha = byte(alpha);
        rgb.extend([red, green, blue].map(|own| ((byte(own) * alpha + 255 * (255 - alpha) + 127) / 255) as u8));
    }
    rgb
}
