//! GLM-4-0414: GLM with a further norm after attention and after the MLP.

use super::{Classes, Family, glm, llama, reader::Reader};
use crate::{
    Error,
    config::{ModelConfig, Task},
};

pub const FAMILY: Family = Family { name: "Glm4", classes: Classes::Decoder(&[("Glm4ForCausalLM", "glm4")]), read };

fn read(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let shape = config.shape(&glm::SCHEMA)?;
    let mut residuals = llama::residuals(&shape);
    residuals[0].output_norm = Some(shape.norm("post_self_attn_layernorm"));
    residuals[1].output_norm = Some(shape.norm("post_mlp_layernorm"));
    let layers = shape.layers(glm::attention(config, &shape)?, glm::mlp(&shape), residuals);
    config.model(&shape, llama::NAMES, layers, Task::Generate(llama::decoder(&shape)))
}
