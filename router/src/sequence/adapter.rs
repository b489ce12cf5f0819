//! A LoRA adapter, as far as a router knows it: where its files are, and what they must hold.

use serde::{Deserialize, Serialize};
use shardfleet_proto::shard;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Adapter {
    /// What clients call it.
    pub name: String,
    /// A hub id, or the whole path of a folder.
    pub model_id: String,
    /// The hub commit.
    pub revision: Option<String>,
    /// Of its tensors and their scales. Slots and cached prefixes go by this, since a name may be given to other weights.
    pub digest: String,
    pub rank: u32,
}

impl Adapter {
    /// Says what a name must be, if this is not one.
    pub fn check_name(name: &str) -> Result<(), &'static str> {
        let is_plain = name.trim() == name && !name.contains(char::is_control) && !["tgi", "dummy"].contains(&name);
        match is_plain && (1..=256).contains(&name.len()) {
            true => Ok(()),
            false => Err(
                "must have from 1 to 256 bytes of printable text with no space at either end, and not be tgi or dummy",
            ),
        }
    }
}

impl From<&Adapter> for shard::Adapter {
    fn from(adapter: &Adapter) -> Self {
        let Adapter { name, model_id, revision, digest, rank } = adapter.clone();
        Self { name, model_id, revision, digest, rank }
    }
}

impl From<shard::Adapter> for Adapter {
    fn from(shard::Adapter { name, model_id, revision, digest, rank }: shard::Adapter) -> Self {
        Self { name, model_id, revision, digest, rank }
    }
}
