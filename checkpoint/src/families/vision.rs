//! Reads what the families that take pictures have in common: a processor's settings, and a SigLIP tower.

use std::path::Path;

use super::reader::{MAX_COUNT, MAX_WIDTH, Reader};
use crate::{
    Error,
    config::{Activation, Connector, Filter, Projections, TowerNames, TowerSpec, Vision, VisionSpec},
    json::{self, Object, Settings},
};

/// transformers 5 nests the first file's settings in the second.
const PROCESSOR_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];
pub const TOWER: &str = "vision_config";
/// In pixels: far above any published model's.
pub const MAX_SIDE: usize = 1 << 13;

/// Those that the model in `dir` may have.
pub(crate) fn processor_files(dir: &Path) -> Vec<String> {
    let has_tower = json::read(&dir.join("config.json")).ok().flatten().is_some_and(|it| it.contains_key(TOWER));
    PROCESSOR_FILES.into_iter().filter(|_| has_tower).map(String::from).collect()
}

/// Gives `read` the tower's settings and the processor's. What it does not support leaves the model its text.
pub fn read(
    config: &Reader<'_>,
    vocab_size: usize,
    read: impl FnOnce(Settings<'_>, Settings<'_>) -> Result<VisionSpec, Error>,
) -> Result<Vision, Error> {
    let Some(tower) = config.nested(TOWER)? else { return Ok(Vision::Absent) };
    if config.overrides.language_model_only {
        return Ok(Vision::Unused("it was started with --language-model-only".into()));
    }
    let [flat, nested] = PROCESSOR_FILES.map(|name| config.dir.join(name));
    let within = json::read(&nested)?.and_then(|outer| outer.get("image_processor")?.as_object().cloned());
    let (path, mut object): (_, Object) = match (within, json::read(&flat)?) {
        (Some(object), _) => (nested, object),
        (None, Some(object)) => (flat, object),
        (None, None) => return Ok(Vision::Unused(format!("its folder has no {}", PROCESSOR_FILES[0]))),
    };
    object.extend(config.overrides.processor.clone());
    let processor = Settings { path: &path, object: &object };
    match require(processor, "do_resize", true).and_then(|()| read(tower, processor)) {
        Ok(spec) if spec.preprocessing.token as usize >= vocab_size => {
            Ok(Vision::Unused("its picture token is beyond vocab_size".into()))
        }
        Ok(spec) => Ok(Vision::Used(spec.into())),
        Err(Error::Unsupported { reason, .. }) => Ok(Vision::Unused(reason)),
        Err(error) => Err(error),
    }
}

/// Refuses a switch that is not in the one position that is implemented, which is also its default.
pub fn require(settings: Settings<'_>, key: &str, position: bool) -> Result<(), Error> {
    match settings.get(key)?.unwrap_or(position) == position {
        true => Ok(()),
        false => Err(settings.unsupported(format!("{key} {} is not supported; only {position} is", !position))),
    }
}

/// `resample` has Pillow's numbers.
pub fn filter(processor: Settings<'_>, default: Filter) -> Result<Filter, Error> {
    match processor.get::<u8>("resample")? {
        None => Ok(default),
        Some(1) => Ok(Filter::Lanczos),
        Some(2) => Ok(Filter::Bilinear),
        Some(3) => Ok(Filter::Bicubic),
        Some(other) => Err(processor.unsupported(format!("resample {other} is not supported; 1, 2 and 3 are"))),
    }
}

/// A size in pixels, from an object such as `size`.
pub fn edge(processor: Settings<'_>, [outer, key]: [&str; 2], most: usize, default: usize) -> Result<usize, Error> {
    processor.nested(outer)?.map_or(Ok(default), |sizes| sizes.size(key, most, Some(default)))
}

/// The defaults are a mean and a deviation for each colour.
pub fn normalization(processor: Settings<'_>, [mean, deviation]: [[f64; 3]; 2]) -> Result<[[f32; 2]; 3], Error> {
    let is_on = |key| processor.get(key).map(|it| it.unwrap_or(true));
    let scale = if is_on("do_rescale")? { processor.positive("rescale_factor")?.unwrap_or(1.0 / 255.0) } else { 1.0 };
    let (mean, deviation) = match is_on("do_normalize")? {
        true => (processor.get("image_mean")?.unwrap_or(mean), processor.get("image_std")?.unwrap_or(deviation)),
        false => ([0.0; 3], [1.0; 3]),
    };
    if deviation.contains(&0.0) {
        return Err(processor.invalid("image_std must not be 0".into()));
    }
    Ok([0, 1, 2].map(|colour| [scale, -mean[colour]].map(|it| (it / deviation[colour]) as f32)))
}

pub fn activation(tower: Settings<'_>) -> Result<Activation, Error> {
    match tower.get::<&str>("hidden_act")? {
        None | Some("gelu_pytorch_tanh" | "gelu_new") => Ok(Activation::GeluTanh),
        Some("gelu") => Ok(Activation::Gelu),
        Some(name) => Err(tower.unsupported(format!("a tower's hidden_act {name:?} is not supported; GELU is"))),
    }
}

/// The width of a tower, and its heads under this key.
pub fn width_and_heads(tower: Settings<'_>, key: &str, [width, heads]: [usize; 2]) -> Result<[usize; 2], Error> {
    let (width, heads) = (tower.size("hidden_size", MAX_WIDTH, Some(width))?, tower.size(key, MAX_COUNT, Some(heads))?);
    match width.is_multiple_of(4 * heads) {
        true => Ok([width, heads]),
        false => {
            Err(tower.unsupported(format!("a tower's hidden_size ({width}) must be a multiple of 4 for each head")))
        }
    }
}

/// What differs between the families that have a SigLIP tower.
pub struct Siglip {
    /// The defaults of its width and its heads, and of its patches' side.
    pub width_and_heads: [usize; 2],
    pub patch_size: usize,
    /// In pixels, of each tile.
    pub side: usize,
    pub roots: [&'static [&'static str]; 2],
    pub connector: Connector,
}

impl Siglip {
    /// `merge` gives the side of a token from that of a tile, both in patches.
    pub fn read(
        self,
        [tower, processor]: [Settings<'_>; 2],
        merge: impl FnOnce(usize) -> usize,
    ) -> Result<TowerSpec, Error> {
        let [hidden_size, heads] = width_and_heads(tower, "num_attention_heads", self.width_and_heads)?;
        let patch_size = tower.size("patch_size", MAX_SIDE, Some(self.patch_size))?;
        let (side, position_side) = (self.side, tower.size("image_size", MAX_SIDE, Some(224))? / patch_size);
        let merge = merge(position_side);
        if side / patch_size != position_side || position_side == 0 || !position_side.is_multiple_of(merge) {
            let reason =
                format!("tiles of {side} pixels do not suit the tower's image_size and its merging of patches");
            return Err(processor.unsupported(reason));
        }
        Ok(TowerSpec {
            normalization: normalization(processor, [[0.5; 3]; 2])?,
            frames: None,
            rope_theta: None,
            intermediate_size: tower.size("intermediate_size", MAX_WIDTH, Some(3072))?,
            layers: tower.size("num_hidden_layers", MAX_COUNT, Some(12))?,
            activation: activation(tower)?,
            epsilon: tower.positive("layer_norm_eps")?.unwrap_or(1e-6) as f32,
            connector: self.connector,
            names: TowerNames {
                roots: self.roots[0],
                connector_roots: self.roots[1],
                patches: "embeddings.patch_embedding",
                positions: "embeddings.position_embedding",
                final_norm: "post_layernorm",
                layers: "encoder.layers",
                norms: ["layer_norm1", "layer_norm2"],
                qkv: Projections::Separate(&["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
                output: "self_attn.out_proj",
                mlp: ["mlp.fc1", "mlp.fc2"],
            },
            patch_size,
            position_side,
            hidden_size,
            heads,
            merge,
        })
    }
}
