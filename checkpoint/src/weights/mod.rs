//! Safetensors weights, in one file or in several under an index. Opening reads only the headers.

mod header;
pub(crate) mod index;
mod tensor;

use std::{
    collections::HashMap,
    fs::File,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use crate::{DType, Error};
use header::Entry;
use index::{INDEX_FILE, Index, SINGLE_FILE};
pub use tensor::Tensor;

/// What to do with a checkpoint that has only pickled weights.
pub(crate) const CONVERT_PICKLES: &str = "pickled weights can run code, so they are never loaded. Convert them: \
    python -c \"from transformers import AutoModelForCausalLM as M; \
    M.from_pretrained('MODEL', dtype='auto').save_pretrained('FOLDER')\"";

/// The tensors of a checkpoint.
#[derive(Debug)]
pub struct Weights {
    /// The file that says which tensors there are.
    listing: PathBuf,
    files: Vec<(PathBuf, File)>,
    /// Each tensor's place in `files`, and in that file.
    tensors: HashMap<String, (usize, Entry)>,
}

impl Weights {
    pub fn open(dir: &Path) -> Result<Self, Error> {
        let mut weights = Self { listing: dir.join(SINGLE_FILE), files: Vec::new(), tensors: HashMap::new() };
        if weights.listing.exists() {
            let entries = weights.add_file(dir.join(SINGLE_FILE))?;
            weights.tensors.extend(entries.into_iter().map(|(name, entry)| (name, (0, entry))));
            return Ok(weights);
        }
        weights.listing = dir.join(INDEX_FILE);
        let index = Index::read(dir)?.ok_or_else(|| no_weights(dir))?;
        for (place, (file, names)) in index.tensors_by_file.into_iter().enumerate() {
            let path = dir.join(file);
            let mut entries = weights.add_file(path.clone())?;
            for name in names {
                let absent =
                    || Error::file(&path, format!("{INDEX_FILE} puts the tensor {name} here, but it is missing"));
                let entry = entries.remove(&name).ok_or_else(absent)?;
                weights.tensors.insert(name, (place, entry));
            }
        }
        Ok(weights)
    }

    fn add_file(&mut self, path: PathBuf) -> Result<HashMap<String, Entry>, Error> {
        // Opening a pipe would wait for ever.
        let file = match path.metadata() {
            Ok(metadata) if metadata.is_file() => File::open(&path).map_err(Error::io(&path))?,
            Ok(_) => return Err(Error::file(&path, "this is not a regular file")),
            Err(e) if e.kind() == ErrorKind::NotFound => {
                return Err(Error::file(
                    &path,
                    format!("{INDEX_FILE} lists this file, but it is missing: download it"),
                ));
            }
            Err(e) => return Err(Error::io(&path)(e)),
        };
        let entries = header::read(&path, &file)?;
        self.files.push((path, file));
        Ok(entries)
    }

    /// Whether `dir` holds every weight file, sound or not.
    pub(crate) fn are_in(dir: &Path) -> Result<bool, Error> {
        Ok(dir.join(SINGLE_FILE).exists()
            || Index::read(dir)?.is_some_and(|index| index.files().all(|file| dir.join(file).exists())))
    }

    /// The precision that most values are stored in; norms are often wider than the rest.
    pub(crate) fn main_dtype(&self) -> Option<DType> {
        let values = |dtype: DType| -> u64 {
            let entries = self.tensors.values().map(|(_, entry)| entry);
            entries.filter(|entry| entry.dtype() == Some(dtype)).map(|entry| entry.len() / dtype.bytes() as u64).sum()
        };
        [DType::F32, DType::F16, DType::Bf16]
            .into_iter()
            .filter(|&dtype| values(dtype) > 0)
            .max_by_key(|&it| values(it))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// The name of every tensor, in no order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// Maps one tensor. Only the pages that are then read are loaded.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, Error> {
        let absent =
            || Error::file(&self.listing, format!("the tensor {name} is missing, and config.json calls for it"));
        let (place, entry) = self.tensors.get(name).ok_or_else(absent)?;
        let (path, file) = &self.files[*place];
        if entry.shape != shape {
            let found = &entry.shape;
            return Err(Error::file(
                path,
                format!("the tensor {name} has the shape {found:?}, but config.json implies {shape:?}"),
            ));
        }
        let dtype = entry.dtype().ok_or_else(|| Error::Unsupported {
            path: path.clone(),
            reason: format!("the tensor {name} is {}, which is not supported; BF16, F16 and F32 are", entry.dtype),
        })?;
        Tensor::map(file, entry.data_offsets[0], entry.len(), dtype).map_err(Error::io(path))
    }
}

fn no_weights(dir: &Path) -> Error {
    let pickled = ["pytorch_model.bin", "pytorch_model.bin.index.json"].iter().any(|file| dir.join(file).exists());
    let advice = if pickled { CONVERT_PICKLES } else { "download the model's safetensors weights into it" };
    Error::file(dir, format!("this folder has neither {SINGLE_FILE} nor {INDEX_FILE}; {advice}"))
}
