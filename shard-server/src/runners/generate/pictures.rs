//! Pictures in prompts: their way through the tower, and what they make of a step's rows.

use std::ops::Range;

use shardfleet_backend::{self as backend, Backend, Batch, Span, Tensors};
use shardfleet_checkpoint::VisionSpec;

use crate::{
    Assignment, Failure,
    assignment::PictureRoom,
    loader::PipelineLoader,
    models::Tower,
    runners::{
        Embedded, Encoding, Placeholder, Work,
        state::{broken, require},
    },
};

pub struct Pictures<B: Tensors> {
    pub tower: Tower<B>,
    bidirectional: bool,
    has_mrope: bool,
    /// The tokens of the tile that is in the tower, and its next layer.
    under_way: Option<(usize, usize)>,
}

impl<B: Backend> Pictures<B> {
    pub fn load(backend: &mut B, assignment: &Assignment, spec: &VisionSpec) -> Result<Self, Failure> {
        let Assignment { dir, config, dtype, budgets, .. } = assignment;
        let mut loader = PipelineLoader::of_tower(backend, dir, config, *dtype)?;
        let tower = Tower::build(&mut loader, &spec.tower, config.hidden_size, PictureRoom::of(spec, budgets))?;
        Ok(Self { tower, bidirectional: spec.bidirectional, has_mrope: spec.mrope_section.is_some(), under_way: None })
    }

    pub fn encode(
        &mut self,
        backend: &mut B,
        &Encoding { ref tile, stages, first_row }: &Encoding,
    ) -> Result<(), Failure> {
        let Tower { spec, room, .. } = &self.tower;
        let (layers, room, token_bytes) = (spec.layers, *room, 3 * spec.patches() * spec.patch_size.pow(2));
        if let Some(tile) = tile {
            let fits = (1..=room.tile).contains(&tile.tokens()) && tile.pixels.len() == tile.tokens() * token_bytes;
            require(fits, "a tile fits the tower, and has all its pixels")?;
            self.tower.start(backend, tile)?;
            self.under_way = Some((tile.tokens(), 0));
        }
        let (tokens, first) = self.under_way.ok_or_else(|| broken("a tile comes with its first stage"))?;
        require(first + stages <= layers && first_row + tokens <= room.rows, "a tile's stages and its rows exist")?;
        self.under_way = Some((tokens, first + stages));
        Ok((first..first + stages).try_for_each(|layer| self.tower.forward(backend, layer, tokens, first_row))?)
    }

    /// Adds `span`, which is all of `work`, to a batch that has so many `rows`.
    pub fn add(
        &self,
        batch: &mut Batch,
        (span, rows): (Span, usize),
        work: &Work,
        placeholders: &[Placeholder],
    ) -> Result<(), Failure> {
        let (end, mut next) = (span.start + span.count, span.start);
        for &Embedded { start, count, first_row } in &work.embedded {
            let exists = next <= start && start + count <= end && first_row + count <= self.tower.room.rows;
            require(exists && count > 0, "embedded tokens are in their work, in order, and their rows exist")?;
            batch.embedded.push(backend::Embedded { row: rows + start - span.start, count, source: first_row });
            next = start + count;
        }
        if self.has_mrope {
            batch.rotary.extend(rotary_positions(placeholders, span.start..end));
        }
        next = span.start;
        let mut cut = |until: usize, bidirectional| {
            let (start, outputs) = (next, (until + span.outputs).saturating_sub(end));
            let count = until - std::mem::replace(&mut next, until);
            batch.spans.extend((count > 0).then_some(Span {
                start,
                count,
                outputs: outputs.min(count),
                bidirectional,
                ..span
            }));
        };
        for embedded in work.embedded.iter().filter(|_| self.bidirectional) {
            cut(embedded.start, false);
            cut(embedded.start + embedded.count, true);
        }
        cut(end, false);
        Ok(())
    }
}

/// M-RoPE's time, row and column. A tile's tokens share a time, and the text after it goes on from its longer side.
fn rotary_positions(mut placeholders: &[Placeholder], positions: Range<usize>) -> impl Iterator<Item = [u32; 3]> {
    let mut saved = 0;
    positions.map(move |position| {
        while let [Placeholder { start, grid }, rest @ ..] = placeholders {
            match position.checked_sub(*start) {
                None => break,
                Some(index) if index < grid.tokens() => {
                    return [0, index / grid.columns, index % grid.columns].map(|own| (start - saved + own) as u32);
                }
                Some(_) => (saved, placeholders) = (saved + grid.tokens() - grid.rows.max(grid.columns), rest),
            }
        }
        [(position - saved) as u32; 3]
    })
}

/// Whether they have tokens, and follow one another within a prompt of this length.
pub fn are_in_order(placeholders: &[Placeholder], prompt_length: usize) -> bool {
    let bounds = placeholders.iter().flat_map(|it| [it.start, it.start + it.grid.tokens()]);
    placeholders.iter().all(|it| it.grid.tokens() > 0) && bounds.chain([prompt_length]).is_sorted()
}
