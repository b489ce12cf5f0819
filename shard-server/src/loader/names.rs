//! The ways in which checkpoints spell a tensor's name, and the tensors that nothing has asked for.

use shardfleet_checkpoint::{ModelConfig, Weights};

use super::Loader;
use crate::Failure;

/// How the names end of tensors that change nothing: tables that are worked out anew, and scales for rounding that is
/// not being done.
const HARMLESS: [&str; 8] = [
    ".inv_freq",
    ".input_scale",
    ".input_global_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".q_scale",
    ".prob_scale",
];

/// How a checkpoint that also sees has nested its text model: what its names start with, and whether the usual prefix follows.
#[derive(Clone, Copy)]
pub(super) struct Nesting(&'static str, bool);

impl Nesting {
    pub fn of(weights: &Weights) -> Self {
        let is_used = |nesting: &Self| weights.names().any(|name| name.starts_with(nesting.0));
        [Self("model.language_model.", false), Self("model.text_model.", false), Self("language_model.", true)]
            .into_iter()
            .find(is_used)
            .unwrap_or(Self("", true))
    }
}

/// A weight that is no module's has its companions beside it, as `down_proj` has `down_proj_bias`.
fn bare_name(module: &str, tensor: &str) -> String {
    tensor.strip_prefix("weight").map_or_else(|| format!("{module}_{tensor}"), |rest| format!("{module}{rest}"))
}

impl Loader {
    /// As this checkpoint would spell `name`.
    fn nested(&self, name: &str) -> String {
        match (self.nesting, name.strip_prefix(self.prefix)) {
            (Nesting(outer, true), _) => [outer, name].concat(),
            (Nesting(outer, false), Some(inner)) => [outer, inner].concat(),
            (Nesting(_, false), None) => name.to_owned(),
        }
    }

    fn find_name(&self, name: &str) -> Option<String> {
        let nested = self.nested(name);
        [Some(&*nested), name.strip_prefix(self.prefix), Some(name)]
            .into_iter()
            .flatten()
            .find(|name| self.weights.contains(name))
            .map(str::to_owned)
    }

    /// The checkpoint's name for a tensor of `module`, if it has that tensor.
    pub(super) fn find(&self, module: &str, tensor: &str) -> Option<String> {
        self.find_name(&format!("{module}.{tensor}")).or_else(|| self.find_name(&bare_name(module, tensor)))
    }

    /// The name to read a tensor by, whether or not it is there.
    pub(super) fn take_name(&self, name: &str) -> String {
        let name = self.find_name(name).unwrap_or_else(|| self.nested(name));
        self.wanted.borrow_mut().insert(name.clone());
        name
    }

    /// The same for a tensor of `module`.
    pub(super) fn take(&self, module: &str, tensor: &str) -> String {
        let is_bare =
            ["weight", "blocks", "bias"].iter().any(|tensor| self.find_name(&bare_name(module, tensor)).is_some());
        self.take_name(&if is_bare { bare_name(module, tensor) } else { format!("{module}.{tensor}") })
    }

    /// Has the tensors whose names start otherwise count as read.
    pub(super) fn ignore_all_but(&self, start: &str) {
        self.wanted.borrow_mut().extend(self.weights.names().filter(|name| !name.starts_with(start)).map(String::from));
    }

    /// Refuses tensors that went unread where the family knows all that may, and otherwise logs them. Only rank 0 asks
    /// for every one that the config calls for.
    pub fn check_unread(&self, config: &ModelConfig) -> Result<(), Failure> {
        self.check_unread_beyond(config.unused_tensors.as_deref(), config.tie_word_embeddings)
    }

    pub(super) fn check_unread_beyond(&self, unused: Option<&[String]>, is_tied: bool) -> Result<(), Failure> {
        const SHOWN: usize = 8;
        let wanted = self.wanted.borrow();
        let mut unread: Vec<&str> = self.weights.names().filter(|name| !wanted.contains(*name)).collect();
        if let Some(unused) = unused {
            let is_known = |name: &str| {
                unused.iter().any(|part| name.contains(part))
                    || HARMLESS.iter().any(|end| name.ends_with(end))
                    || is_tied && name.ends_with("lm_head.weight")
                    // AutoGPTQ gives zeros to modules that had no bias.
                    || name.strip_suffix(".bias").is_some_and(|module| self.weights.contains(&format!("{module}.qweight")))
            };
            unread.retain(|name| !is_known(name));
        }
        unread.sort_unstable();
        let (count, shown) = (unread.len(), &unread[..unread.len().min(SHOWN)]);
        let more = if count > SHOWN { " and more" } else { "" };
        match (unread.first(), unused) {
            (None, _) => {}
            (Some(_), None) => {
                tracing::info!(count, "skipped tensors that config.json does not call for: {shown:?}{more}")
            }
            (Some(first), Some(_)) => {
                let fault = format!(
                    "would go unread, so the answers could be wrong. Check that config.json belongs to these weights. \
                     The unread tensors are {shown:?}{more}"
                );
                return Err(self.weights.fault(first, fault).into());
            }
        }
        Ok(())
    }
}

pub(super) fn path(config: &ModelConfig, layer: Option<usize>, name: &str) -> String {
    match (layer, config.draft_head().and_then(|head| head.own_path)) {
        (None, _) => name.to_owned(),
        (Some(index), Some(head)) if index == config.layers.len() => format!("{head}.{name}"),
        (Some(index), _) => format!("{}.{index}.{name}", config.names.layers),
    }
}
