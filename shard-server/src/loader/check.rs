//! Finds the tensors that a checkpoint lacks or has in another shape, by building its graph with no device.

use std::path::Path;

use shardfleet_backend::{BufferKind, HostDeltaNet, KvScales, Norm, Routing, Tensors};
use shardfleet_checkpoint::{Activation, DType, ExpertLayout, ExpertsSpec, ModelConfig, NormSpec};

use super::{Builder, ExpertsSlice, Loader, Role, Rows, WeightSlice, builder::part, names::path};
use crate::Failure;

/// Looks up every tensor as a load would, with the same errors, and keeps none.
pub struct Checker<'a> {
    loader: Loader,
    config: &'a ModelConfig,
}

impl<'a> Checker<'a> {
    pub fn new(dir: &Path, config: &'a ModelConfig) -> Result<Self, Failure> {
        Ok(Self { loader: Loader::open(dir, config, DType::F32)?, config })
    }

    /// Once a graph has been built.
    pub fn check_unread(&self) -> Result<(), Failure> {
        // Where they are only logged, a shard does that.
        if self.config.unused_tensors.is_some() { self.loader.check_unread(self.config) } else { Ok(()) }
    }
}

impl Tensors for Checker<'_> {
    type Matrix = ();
    type Vector = ();
    type Buffer = ();
    type Experts = ();
    type DeltaNet = ();
}

impl Builder<Self> for Checker<'_> {
    fn matrix(&mut self, role: Role, parts: &[WeightSlice], _: Option<Activation>) -> Result<(), Failure> {
        // One row is enough, and spares a transposed matrix its copy.
        let first_row = |slice: &WeightSlice| WeightSlice { outputs: 0..1, ..slice.clone() };
        parts.iter().try_for_each(|slice| part(&self.loader, self.config, role, &first_row(slice)).map(drop))
    }

    fn norm(&mut self, layer: Option<usize>, spec: &NormSpec, width: usize) -> Result<Norm<()>, Failure> {
        self.loader.norm(|_| Ok(()), &path(self.config, layer, spec.name), width, *spec)
    }

    fn kv_scales(&mut self, layer: usize, module: &str) -> Result<KvScales, Failure> {
        self.loader.kv_scales(&path(self.config, Some(layer), module))
    }

    fn floats(&mut self, layer: Option<usize>, name: &str, shape: &[usize]) -> Result<Vec<f32>, Failure> {
        self.loader.floats(&path(self.config, layer, name), shape)
    }

    fn has(&self, module: &str, tensor: &str) -> bool {
        self.loader.has(module, tensor)
    }

    fn expert_layout(&self, layer: usize, spec: &ExpertsSpec) -> ExpertLayout {
        self.loader.expert_layout(self.config, layer, spec)
    }

    fn experts(&mut self, slice: &ExpertsSlice<'_>, _: Routing) -> Result<(), Failure> {
        let first_column = ExpertsSlice { columns: 0..1, ..slice.clone() };
        (0..slice.spec.count).try_for_each(|expert| {
            first_column.inputs(&self.loader, self.config, expert)?;
            first_column.output(&self.loader, self.config, expert, 0..1).map(drop)
        })
    }

    fn delta_net(&mut self, _: HostDeltaNet) -> Result<(), Failure> {
        Ok(())
    }

    fn buffer(&mut self, _: Rows, _: usize, _: BufferKind) -> Result<(), Failure> {
        Ok(())
    }
}
