//! A matrix that LoRA adapters may change, and a rank's part of an adapter for it.

use half::{f16, slice::HalfFloatSliceExt};
use shardfleet_backend::{AdapterLayout, HostMatrix, LowRank, Precision, RANK_STEP, STRIP};
use shardfleet_checkpoint::{Activation, Adapter, AdapterSlots, AdapterWeights, ModelConfig, StoredMatrix};

use super::{Role, WeightSlice, names::path, precision};
use crate::Failure;

pub struct Adaptable {
    layer: usize,
    parts: Vec<WeightSlice>,
    /// The first part of each module.
    modules: Vec<usize>,
    pub layout: AdapterLayout,
}

impl Adaptable {
    /// For the matrix that [`super::Builder::matrix`] makes of these. Only those of the layers are adaptable.
    pub fn of(role: Role, parts: &[WeightSlice], then: Option<Activation>, slots: AdapterSlots) -> Option<Self> {
        let (Role::Layer(layer) | Role::Gate(layer)) = role else { return None };
        let (mut modules, mut widths) = (Vec::<usize>::new(), Vec::new());
        for (index, part) in parts.iter().enumerate() {
            let known = modules.iter().position(|&first| parts[first].module == part.module);
            widths.push((known.unwrap_or(modules.len()), part.outputs.len()));
            modules.extend(known.is_none().then_some(index));
        }
        let layout =
            AdapterLayout::new(parts[0].inputs.len(), &widths, then.is_some_and(Activation::is_gated), slots.rank);
        Some(Self { layer, parts: parts.to_vec(), modules, layout })
    }

    /// The name that an [`Adapter`] knows each of its modules by, and the module's whole shape.
    pub fn modules<'a>(&'a self, config: &'a ModelConfig) -> impl Iterator<Item = (String, [usize; 2])> + 'a {
        self.modules.iter().map(|&first| {
            let name = path(config, Some(self.layer), self.parts[first].module);
            (name.strip_prefix(config.names.prefix).unwrap_or(&name).to_owned(), self.parts[first].shape)
        })
    }

    /// Slices B as the matrix's outputs are, and A as its inputs. The adapter's shapes and ranks have been checked.
    pub fn pack(&self, config: &ModelConfig, adapter: &Adapter, weights: &AdapterWeights) -> Result<LowRank, Failure> {
        let names = self.modules(config).map(|(name, _)| name).enumerate();
        let present: Vec<_> =
            names.filter_map(|(index, name)| Some((index, adapter.modules.get(&name)?, name))).collect();
        let (LowRank { mut shape, .. }, layout) = (LowRank::default(), &self.layout);
        present.iter().for_each(|(index, module, _)| shape.ranks[*index] = module.rank.next_multiple_of(RANK_STEP));
        shape.rank = shape.ranks.into_iter().max().unwrap_or(0);
        let mut values = vec![0; layout.values(shape.rank)];
        for (index, module, name) in present {
            let [Some((a, of_a)), Some((b, of_b))] = weights.matrices[&name].each_ref().map(narrowed) else {
                return Err(adapter.fault(module, "or its lora_B has a value that is not a finite number").into());
            };
            shape.factors[index] = module.scale * of_a * of_b;
            let rows = values[layout.a_offset(shape.rank, index)..].chunks_mut(layout.input_stride);
            for (out, row) in rows.zip(a.chunks(module.shape[1])) {
                let own = row[self.parts[0].inputs.clone()].reinterpret_cast();
                out[..own.len()].copy_from_slice(own);
            }
            for (part, &(_, first)) in self.parts.iter().zip(&layout.parts).filter(|(_, place)| place.0 == index) {
                for (output, column) in part.outputs.clone().zip(first..) {
                    let strip = layout.strips(column).find(|&strip| layout.strip_modules[strip] as usize == index);
                    let start = layout.b_offset(shape.rank, strip.expect("each part has its strips")) + column % STRIP;
                    for (rank, value) in b[output * module.rank..][..module.rank].iter().enumerate() {
                        values[start + rank * STRIP] = value.to_bits();
                    }
                }
            }
        }
        Ok(LowRank { shape, values })
    }
}

/// The values, divided by the power of two that brings the largest near the top of `f16`, and that power. It is found
/// from the whole tensor, so that a value is the same on any shard count. `None` if one is not finite.
fn narrowed(StoredMatrix { dtype, bytes }: &StoredMatrix) -> Option<(Vec<f16>, f32)> {
    const TOP: f32 = 16_384.0;
    const EXPONENT: u32 = 0xff << 23;
    let (stored_as, count) = (precision(*dtype), bytes.len() / dtype.bytes());
    let (mut floats, mut halves) = (vec![0.0; count], vec![f16::ZERO; count]);
    let whole = HostMatrix { bytes, stored_as, load_as: Precision::F32, stride: count, rows: 0..1, columns: 0..count };
    whole.read_row(0, &mut floats);
    let largest = f32::from_bits(floats.iter().map(|value| value.to_bits() & EXPONENT).max()?);
    let factor = Some(largest).filter(|it| it.is_finite())?.max(2f32.powi(-40)) / TOP;
    floats.iter_mut().for_each(|value| *value /= factor);
    halves.convert_from_f32_slice(&floats);
    Some((halves, factor))
}
