//! Pictures in a conversation. Their headers say what they cost, so a request is refused before any is decoded.
//!
//! [`open`] gets the files, [`expand`] gives each its tokens in the prompt, and [`prepare`] makes the tiles.

mod fetch;
mod store;

use std::ops::Range;

use bytes::Bytes;
use futures_util::future::try_join_all;
use ring::digest::{self, SHA256};
use shardfleet_pictures::{Grid, Layout, Preprocessing};
use shardfleet_scheduler::Placeholder;
use store::Key;
pub(crate) use store::PictureStore;

use super::Tasks;
use crate::{
    catalog::{Model, Pictures},
    chat::{Picture, PictureSource},
    context::RequestContext,
    error::Error,
    sequence::{Group, Tile, max_tile_tokens},
};

/// Of all the tiles of one request, which pass between routers in one message.
const MAX_TILE_BYTES: usize = 192 << 20;
/// The unit of a tower's costs.
const MILLION: usize = 1_000_000;

/// A picture whose header has been read.
pub(super) struct Opened {
    field: String,
    marker: String,
    file: Bytes,
    /// Of the file, and of the settings that it is scaled by.
    digest: digest::Digest,
    pixels: usize,
    settings: Preprocessing,
    layout: Layout,
    /// The position of each tile's first token. Until [`locate`], that counts only tokens of its kind.
    starts: Vec<usize>,
}

impl Opened {
    pub fn tokens(&self) -> usize {
        self.layout.tiles() * self.layout.tile().count()
    }

    /// The positions of each tile.
    pub fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        self.starts.iter().map(|&start| start..start + self.layout.tile().count())
    }
}

pub(super) async fn open(
    tasks: &Tasks,
    context: &RequestContext,
    model: &Model,
    pictures: &[Picture],
) -> Result<Vec<Opened>, Error> {
    let (Some(first), name, rules) = (pictures.first(), &model.key.name, &model.picture_rules) else {
        return Ok(Vec::new());
    };
    let refused = |why: &str| Error::invalid(&first.field, format!("is a picture, but the model {name:?} {why}"));
    let settings = match &model.pictures {
        Pictures::Taken(settings) => *settings,
        Pictures::NoTower => {
            return Err(refused("takes only text: send text, or serve a model that has a vision tower"));
        }
        Pictures::Unused(reason) => return Err(refused(&format!("is served without its vision tower: {reason}"))),
    };
    if let Some(extra) = pictures.get(rules.most) {
        let (count, most, fix) = (pictures.len(), rules.most, "send fewer, or raise --limit-mm-per-prompt");
        return Err(Error::invalid(
            &extra.field,
            format!("is one of {count} pictures, but at most {most} are allowed: {fix}"),
        ));
    }
    let one = async |Picture { field, source, marker }: &Picture| {
        let file = match source {
            PictureSource::File(file) => file.clone(),
            PictureSource::Url(url) => {
                fetch::fetch(rules, (field, url), tasks.pictures.file_limit, &context.memory).await?
            }
        };
        let (field, marker) = (field.clone(), marker.clone());
        let read = move |file: Bytes| {
            let size =
                shardfleet_pictures::read_size(&file).map_err(|error| Error::invalid(&field, error.to_string()))?;
            let (digest, layout) = (hash(&[format!("{settings:?}").as_bytes(), &file]), Layout::new(settings, size));
            Ok(Opened { field, marker, file, digest, pixels: size[0] * size[1], settings, layout, starts: Vec::new() })
        };
        tasks.workers.run(file.len(), move || read(file)).await?
    };
    try_join_all(pictures.iter().map(one)).await
}

/// Puts each picture's text in place of what the template wrote for it, and leaves `pictures` in the prompt's order.
pub(super) fn expand(rendered: &str, pictures: &mut [Opened]) -> Result<String, Error> {
    pictures.sort_by_cached_key(|picture| rendered.find(&picture.marker));
    let (mut text, mut rest, mut tokens) = (String::new(), rendered, 0);
    for picture in pictures {
        let markup = picture.settings.markup;
        let split = rest.split_once(&picture.marker).filter(|(_, after)| !after.contains(&picture.marker));
        let Some(((before, between), after)) =
            split.and_then(|(head, after)| Some((head.rsplit_once(markup.placeholder)?, after)))
        else {
            let problem = "is a picture where this model's chat template shows none: put it in a message of the user";
            return Err(Error::invalid(&picture.field, problem));
        };
        // The same token typed as text keeps its own embedding.
        let first = tokens + before.matches(markup.token).count();
        picture.starts = (first..first + picture.tokens()).step_by(picture.layout.tile().count()).collect();
        text.extend([before, &picture.layout.text(), between]);
        (rest, tokens) = (after, first + picture.tokens() + between.matches(markup.token).count());
    }
    Ok(text + rest)
}

/// Finds each tile among the `ids` of the `text` that [`expand`] gave.
pub(super) fn locate(text: &str, ids: &[u32], pictures: &mut [Opened]) -> Result<(), Error> {
    let Some(Preprocessing { token, markup, .. }) = pictures.first().map(|it| it.settings) else { return Ok(()) };
    let positions: Vec<_> = (0..ids.len()).filter(|&at| ids[at] == token).collect();
    if positions.len() != text.matches(markup.token).count() {
        let problem = format!("the tokenizer does not make the token {token} of {:?}", markup.token);
        return Err(Error::Failed(format!("{problem}: serve the model with its own tokenizer")));
    }
    pictures.iter_mut().flat_map(|picture| &mut picture.starts).for_each(|start| *start = positions[*start]);
    Ok(())
}

/// The tiles of a prompt that has lost its first `cut` tokens. Only requests with the same `salt` share any work.
pub(super) async fn prepare(
    store: &PictureStore,
    mut pictures: Vec<Opened>,
    cut: usize,
    salt: &str,
    group: &Group,
) -> Result<Vec<(Placeholder, Tile)>, Error> {
    pictures.retain(|picture| picture.starts.iter().any(|&start| start >= cut));
    let (Some(first), mut room) = (pictures.first(), MAX_TILE_BYTES.min(store.limit)) else { return Ok(Vec::new()) };
    let Some(tower) = group.tower.filter(|tower| tower.token_pixels as usize == first.settings.token_pixels) else {
        let fix = "start them with this release, and without --language-model-only";
        return Err(Error::Unavailable(format!("the shards do not have the model's vision tower: {fix}")));
    };
    let (most_bytes, most_tokens) = (room, max_tile_tokens(group));
    for Opened { field, layout, .. } in &pictures {
        let tokens = layout.tile().count();
        if tokens > most_tokens {
            let fix = "scale it down, or raise --max-batch-prefill-tokens";
            return Err(Error::invalid(
                field,
                format!("has {tokens} tokens in one piece, but the shards take {most_tokens}: {fix}"),
            ));
        }
        let problem =
            || format!("brings the scaled pictures to more than the {most_bytes} bytes that are allowed: send fewer");
        room =
            room.checked_sub(layout.tiles() * layout.tile_bytes()).ok_or_else(|| Error::invalid(field, problem()))?;
    }
    let one = async |Opened { field, file, digest, pixels, layout, starts, .. }| {
        let (grid @ Grid { columns, rows }, size) = (layout.tile(), layout.tile_bytes());
        let (len, sizes, whole) =
            (grid.count(), [pixels, layout.tiles() * size], key(&[digest.as_ref(), salt.as_bytes()]));
        let make = move || match shardfleet_pictures::decode(&file) {
            Ok(decoded) => Ok(layout.cut(decoded)),
            Err(error) => Err(Error::invalid(field, error.to_string())),
        };
        let all = store.get_or_make(whole, sizes, make).await?;
        let stage_tokens =
            (len * (tower.token_cost as usize + len * tower.pair_cost as usize)).div_ceil(MILLION).max(1);
        let tile = move |(index, start): (usize, usize)| {
            let (start, key, stages) =
                (start.checked_sub(cut)?, key(&[&whole, &index.to_le_bytes()]), tower.layers as usize);
            let tile = Tile {
                columns: columns as u32,
                rows: rows as u32,
                pixels: all.slice(index * size..(index + 1) * size),
            };
            Some((Placeholder { start, len, key, stages, stage_tokens, whole: tower.bidirectional }, tile))
        };
        Ok::<_, Error>(starts.into_iter().enumerate().filter_map(tile).collect::<Vec<_>>())
    };
    Ok(try_join_all(pictures.into_iter().map(one)).await?.concat())
}

fn hash(parts: &[&[u8]]) -> digest::Digest {
    let mut context = digest::Context::new(&SHA256);
    parts.iter().for_each(|part| context.update(part));
    context.finish()
}

fn key(parts: &[&[u8]]) -> Key {
    hash(parts).as_ref().try_into().expect("SHA-256 has 32 bytes")
}
