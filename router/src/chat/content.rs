//! What a message says: text, and perhaps pictures.
//!
//! While a history is fitted to a template, content stays one string, with a random marker where each picture stands.

use bytes::Bytes;
use data_url::{DataUrl, forgiving_base64};
use serde_json::{Value, json};

use crate::error::Error;

/// Starts each marker. Letters and digits come through any template unchanged.
const MARKER_PREFIX: &str = "picture0marker";
const MARKER_BYTES: usize = MARKER_PREFIX.len() + 32;

pub(crate) struct Picture {
    /// Where the client gave it.
    pub field: String,
    pub source: PictureSource,
    /// No client can know it, so none can type it.
    pub marker: String,
}

pub(crate) enum PictureSource {
    File(Bytes),
    Url(String),
}

impl Picture {
    pub fn new(field: String, source: PictureSource) -> Self {
        Self { field, source, marker: format!("{MARKER_PREFIX}{:032x}", rand::random::<u128>()) }
    }

    /// A `data:` URL holds the file itself. The type that it names is ignored, since clients often guess it.
    pub fn of_url(field: String, url: String) -> Result<Self, Error> {
        let Ok(data) = DataUrl::process(&url) else { return Ok(Self::new(field, PictureSource::Url(url))) };
        Self::decoded(field, data.decode_to_vec().map(|(file, _)| file))
    }

    pub fn of_base64(field: String, text: &str) -> Result<Self, Error> {
        Self::decoded(field, forgiving_base64::decode_to_vec(text.as_bytes()))
    }

    fn decoded<E>(field: String, file: Result<Vec<u8>, E>) -> Result<Self, Error> {
        match file {
            Ok(file) => Ok(Self::new(field, PictureSource::File(file.into()))),
            Err(_) => Err(Error::invalid(field, "is not valid base64, which has only letters, digits, + and /")),
        }
    }
}

pub(crate) enum Part {
    Text(String),
    Picture(Picture),
}

#[derive(Default)]
pub(crate) struct Content {
    pub(super) text: String,
    pub(super) pictures: Vec<Picture>,
}

impl Content {
    pub fn prefixed(self, prefix: &str) -> Self {
        Self { text: format!("{prefix}{}", self.text), ..self }
    }
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        Self { text, pictures: Vec::new() }
    }
}

/// Texts in a row each get a line. What stands beside a picture is the template's choice.
impl FromIterator<Part> for Content {
    fn from_iter<Parts: IntoIterator<Item = Part>>(parts: Parts) -> Self {
        let (mut content, mut follows_text) = (Self::default(), false);
        for part in parts {
            let is_text = matches!(part, Part::Text(_));
            match part {
                Part::Text(text) if follows_text => content.text.extend(["\n", &text]),
                Part::Text(text) if content.text.is_empty() => content.text = text,
                Part::Text(text) => content.text += &text,
                Part::Picture(picture) => {
                    content.text += &picture.marker;
                    content.pictures.push(picture);
                }
            }
            follows_text = is_text;
        }
        content
    }
}

/// Gives a template the parts that it expects. Each marker follows its picture, to show what the template wrote for it.
pub(super) fn into_parts(message: &mut Value, pictures: &[Picture]) {
    let (Some(whole), mut parts, mut done) = (message["content"].as_str(), Vec::new(), 0) else { return };
    let text = |text: &str| (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
    for (at, _) in whole.match_indices(MARKER_PREFIX) {
        if let Some(Picture { marker, .. }) = pictures.iter().find(|it| whole[at..].starts_with(&it.marker)) {
            parts.extend([text(&whole[done..at]), Some(json!({"type": "image"})), text(marker)].into_iter().flatten());
            done = at + MARKER_BYTES;
        }
    }
    if done > 0 {
        parts.extend(text(&whole[done..]));
        message["content"] = parts.into();
    }
}
