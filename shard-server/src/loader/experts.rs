//! Finds a layer's experts in whichever of its family's layouts the checkpoint has.

use std::ops::Range;

use shardfleet_checkpoint::{ExpertLayout, ExpertNames, ExpertsSpec, ModelConfig};

use super::{Loader, Module, Part, names::path};
use crate::Failure;

/// The same columns of each of a layer's experts.
#[derive(Clone)]
pub struct ExpertsSlice<'a> {
    pub layer: usize,
    pub spec: &'a ExpertsSpec,
    pub layout: ExpertLayout,
    pub hidden: usize,
    pub columns: Range<usize>,
}

impl Loader {
    /// With none of them there, errors name the first layout's tensors.
    pub(super) fn expert_layout(&self, config: &ModelConfig, layer: usize, spec: &ExpertsSpec) -> ExpertLayout {
        let is_there = |layout: &ExpertLayout| {
            let name = match layout.experts {
                ExpertNames::Separate(list, [gate, ..]) => &format!("{list}.0.{gate}"),
                ExpertNames::Stacked(input, _) | ExpertNames::Interleaved(input, _) => input,
                // Only their shapes tell it from the layout that is not transposed.
                ExpertNames::StackedTransposed(input, output) => {
                    return [(input, config.hidden_size), (output, spec.intermediate_size)].iter().all(
                        |(name, inputs)| {
                            let name = self.find(&path(config, Some(layer), name), "weight");
                            name.is_some_and(|name| {
                                self.weights.shape(&name).is_some_and(|it| it.get(1) == Some(inputs))
                            })
                        },
                    );
                }
            };
            self.has_weight(&path(config, Some(layer), name))
        };
        spec.layouts.iter().copied().find(is_there).unwrap_or(spec.layouts[0])
    }
}

impl ExpertsSlice<'_> {
    /// One expert's gate and up projections.
    pub(super) fn inputs(&self, loader: &Loader, config: &ModelConfig, expert: usize) -> Result<[Part; 2], Failure> {
        let part = |which: usize| {
            let (width, mut module) = (self.spec.intermediate_size, self.module(config, expert, which));
            let mut outputs = self.columns.clone();
            match self.layout.experts {
                ExpertNames::Separate(..) => {}
                ExpertNames::Stacked(..) | ExpertNames::StackedTransposed(..) => {
                    (module.outputs, outputs) = (2 * width, which * width + outputs.start..which * width + outputs.end);
                }
                ExpertNames::Interleaved(..) => module.parity = Some(which),
            }
            loader.part(&module, outputs, 0..self.hidden)
        };
        Ok([part(0)?, part(1)?])
    }

    /// Its down projection. The slice with the first column has the bias.
    pub(super) fn output(
        &self,
        loader: &Loader,
        config: &ModelConfig,
        expert: usize,
        outputs: Range<usize>,
    ) -> Result<Part, Failure> {
        let bias = self.spec.bias && self.columns.start == 0;
        let module = Module {
            outputs: self.hidden,
            inputs: self.spec.intermediate_size,
            bias,
            ..self.module(config, expert, 2)
        };
        loader.part(&module, outputs, self.columns.clone())
    }

    /// The gate, up or down projection, in the shape of the first two.
    fn module(&self, config: &ModelConfig, expert: usize, which: usize) -> Module {
        let (name, stack) = match self.layout.experts {
            ExpertNames::Separate(list, modules) => (format!("{list}.{expert}.{}", modules[which]), None),
            ExpertNames::Stacked(input, output)
            | ExpertNames::StackedTransposed(input, output)
            | ExpertNames::Interleaved(input, output) => {
                (if which < 2 { input } else { output }.to_owned(), Some((expert, self.spec.count)))
            }
        };
        Module {
            name: path(config, Some(self.layer), &name),
            outputs: self.spec.intermediate_size,
            inputs: self.hidden,
            bias: self.spec.bias,
            transposed: matches!(
                self.layout.experts,
                ExpertNames::StackedTransposed(..) | ExpertNames::Interleaved(..)
            ),
            stack,
            parity: None,
        }
    }
}

/// One kernel multiplies by the same matrix of every expert, so each must be stored as the `first` is.
pub(super) fn check_alike(part: &Part, first: &Part) -> Result<(), Failure> {
    let form = |part: &Part| part.layout().map(|layout| (layout.bits, layout.codes));
    if form(part) == form(first) {
        return Ok(());
    }
    Err(Failure::other(format_args!(
        "{} and {} are not quantised alike, which is not supported: a layer's experts must be all dense or all quantised",
        first.name, part.name
    )))
}
