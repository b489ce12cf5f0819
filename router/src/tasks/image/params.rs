//! What a client asks of an image, and the same once it is known to be within a model's limits.

use std::fmt;

use super::ImageFormat;
use crate::{
    catalog::Pipeline,
    error::Error,
    sequence::Group,
    validate::{at_most, excerpt, within},
};

/// In one request.
pub(crate) const MAX_IMAGES: usize = 16;
const MAX_STEPS: i64 = 200;
const MAX_GUIDANCE: f64 = 100.0;
const MAX_SIDE: u32 = 4096;
const USUAL_SIDE: u32 = 1024;

/// What is absent has diffusers' default.
#[derive(Default)]
pub(crate) struct ImageParams {
    /// The field that holds the prompts.
    pub field: &'static str,
    pub prompts: Vec<String>,
    /// For each prompt.
    pub n: Option<i64>,
    /// `1024x768`, `1024*768` or `auto`.
    pub size: Option<String>,
    /// Each takes the place of that side of `size`.
    pub width: Option<i64>,
    pub height: Option<i64>,
    pub steps: Option<i64>,
    pub guidance: Option<f64>,
    pub text_length: Option<i64>,
    /// One for each image, or one for all. What is `None` is random.
    pub seeds: Vec<Option<u64>>,
    pub format: ImageFormat,
    pub quality: Option<i64>,
}

/// In pixels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Size {
    pub width: u32,
    pub height: u32,
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.width, self.height)
    }
}

pub(super) struct Validated {
    pub size: Size,
    pub steps: u32,
    pub guidance: f32,
    pub text_length: u32,
    pub quality: u8,
    /// For each image: its seed, and how many images have drawn from that before it.
    pub noises: Vec<(u64, u32)>,
}

impl ImageParams {
    pub(super) fn validate(&self, pipeline: &Pipeline, group: &Group) -> Result<Validated, Error> {
        if self.prompts.is_empty() || self.prompts.iter().any(|prompt| prompt.trim().is_empty()) {
            return Err(Error::invalid(self.field, "is empty: say what the image is to show"));
        }
        at_most(self.field, self.prompts.len(), MAX_IMAGES, "prompts")?;
        let n = within("n", self.n.unwrap_or(1), 1..=(MAX_IMAGES / self.prompts.len()) as i64)?;
        let steps = self.steps.unwrap_or(if pipeline.takes_guidance { 28 } else { 4 });
        let longest = i64::from(group.max_input_tokens);
        Ok(Validated {
            size: self.size(pipeline.token_pixels as u32, group.max_total_tokens - group.max_input_tokens)?,
            steps: within("num_inference_steps", steps, 1..=MAX_STEPS)? as u32,
            guidance: within("guidance_scale", self.guidance.unwrap_or(3.5), 0.0..=MAX_GUIDANCE)? as f32,
            text_length: within("max_sequence_length", self.text_length.unwrap_or(longest), 1..=longest)? as u32,
            quality: within("output_compression", self.quality.unwrap_or(100), 0..=100)? as u8,
            noises: self.noises(n as usize * self.prompts.len())?,
        })
    }

    /// There is memory for `most_tokens` squares whose side is `unit`.
    fn size(&self, unit: u32, most_tokens: u32) -> Result<Size, Error> {
        let (square, most) =
            ((unit * most_tokens.isqrt()).min(MAX_SIDE), u64::from(most_tokens) * u64::from(unit * unit));
        let refuse = |field, given: String| {
            let rule = format!("the width and the height must be multiples of {unit} from {unit} to {MAX_SIDE}");
            let area = format!("with at most {most} pixels in all, such as {square}x{square}");
            Error::invalid(
                field,
                format!("is {given}, but {rule}, {area}. The server's --max-image-size sets that area"),
            )
        };
        let (width, height) = match self.size.as_deref().map(str::trim) {
            None | Some("" | "auto") => (square.min(USUAL_SIDE).into(), square.min(USUAL_SIDE).into()),
            Some(text) => {
                let sides = text.split_once(['x', 'X', '*', '×']);
                let sides = sides.and_then(|(width, height)| width.trim().parse().ok().zip(height.trim().parse().ok()));
                sides.ok_or_else(|| refuse("size", format!("{:?}", excerpt(text))))?
            }
        };
        let (width, height) = (self.width.unwrap_or(width), self.height.unwrap_or(height));
        let side =
            |side| u32::try_from(side).ok().filter(|it| (unit..=MAX_SIDE).contains(it) && it.is_multiple_of(unit));
        let sides = side(width).zip(side(height)).filter(|(width, height)| u64::from(width * height) <= most);
        sides.map(|(width, height)| Size { width, height }).ok_or_else(|| match (self.width, self.height) {
            (None, None) => refuse("size", format!("{width}x{height}")),
            (Some(_), _) if self.height.is_none() || side(height).is_some() => {
                refuse("width", format!("{width} with a height of {height}"))
            }
            _ => refuse("height", format!("{height} with a width of {width}")),
        })
    }

    /// One seed fills a batch, as one generator does in diffusers. A generator reads only a seed's low 32 bits.
    fn noises(&self, images: usize) -> Result<Vec<(u64, u32)>, Error> {
        let own = |seed: Option<u64>| (seed.unwrap_or_else(|| rand::random::<u32>().into()), 0);
        match self.seeds[..] {
            [] | [None] => Ok((0..images).map(|_| own(None)).collect()),
            [Some(seed)] => Ok((0..images as u32).map(|index| (seed, index)).collect()),
            _ if self.seeds.len() == images => Ok(self.seeds.iter().copied().map(own).collect()),
            _ => Err(Error::invalid(
                "seed",
                format!("has {} seeds: give one, or {images} for as many images", self.seeds.len()),
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    fn size(text: &str, most_tokens: u32) -> Result<String, Error> {
        ImageParams { size: Some(text.into()), ..ImageParams::default() }.size(16, most_tokens).map(|it| it.to_string())
    }

    #[test]
    fn a_size_may_be_spelt_as_any_client_does() {
        for text in ["1024x768", "1024*768", " 1024 X 768 ", "1024×768"] {
            assert_eq!(size(text, 4096).unwrap(), "1024x768");
        }
        assert_eq!([8192, 4096, 1200].map(|most| size("auto", most).unwrap()), ["1024x1024", "1024x1024", "544x544"]);
        assert_eq!(size("4096x256", 4096).unwrap(), "4096x256");
        for text in ["1040x1024", "1000x1000", "0x0", "-16x-16", "4112x16", "1024", "16x16x16", "4294967312x16"] {
            assert!(
                size(text, 4096).unwrap_err().to_string().contains("1048576 pixels in all, such as 1024x1024"),
                "{text}"
            );
        }
    }

    proptest! {
        #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn only_a_size_that_fits_reaches_a_shard(
            text in "[-+ ]?(16|256|1024|4096|[0-9]{0,21})[x*× ](16|256|1024|4096|[0-9]{0,21})",
            width in prop::option::of(prop_oneof![any::<i64>(), (0..300i64).prop_map(|it| 16 * it)]),
            most_tokens in 1..70_000u32,
        ) {
            if let Ok(Size { width, height }) = (ImageParams { size: Some(text), width, ..ImageParams::default() }).size(16, most_tokens) {
                prop_assert!(width % 16 == 0 && height % 16 == 0 && (1..=most_tokens).contains(&(width / 16 * (height / 16))));
            }
        }
    }
}
