//! Safetensors weights, in one file or in several under an index. Opening reads only the headers.

mod header;
pub(crate) mod index;
mod tensor;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::File,
    io::ErrorKind,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use crate::{Component, DType, Error};
use header::{BYTES, Entry, FP8, WORDS};
use index::{Index, WeightFiles};
pub use tensor::{ByteTensor, Integers, Tensor};

/// Merges a folder's pickles into one safetensors file. `weights_only` keeps torch from running code in them.
const CONVERSION: &str = "import sys, pathlib, torch, safetensors.torch as s; d = pathlib.Path(sys.argv[1]); \
    s.save_file({k: v.clone().contiguous() for f in d.glob('pytorch_model*.bin') \
    for k, v in torch.load(f, 'cpu', weights_only=True).items()}, d / 'model.safetensors', {'format': 'pt'})";
/// How much of the middle of each tensor goes into a fingerprint.
const SAMPLE_BYTES: u64 = 1024;

/// What to do with a folder that has only pickled weights.
pub(crate) fn convert_pickles(folder: &str) -> String {
    format!(
        "pickled weights can run code, so they are never loaded. With torch, numpy and safetensors installed, this \
         converts them: python -c \"{CONVERSION}\" '{}'",
        folder.replace('\'', r"'\''")
    )
}

/// The tensors of a checkpoint.
#[derive(Debug, Default)]
pub struct Weights {
    /// For each folder, the file that says which tensors it has.
    listings: Vec<PathBuf>,
    files: Vec<(PathBuf, File)>,
    /// Each tensor's place in `files`, and in that file.
    tensors: HashMap<String, (usize, Entry)>,
}

impl Weights {
    /// In a pipeline, each tensor's name starts with its component's folder.
    pub fn open(dir: &Path) -> Result<Self, Error> {
        let mut weights = Self::default();
        for (folder, names) in WeightFiles::places(dir) {
            weights.add_folder(if folder.is_empty() { dir.to_owned() } else { dir.join(&folder) }, names, &folder)?;
        }
        Ok(weights)
    }

    /// One component of the pipeline in `dir`.
    pub fn of_component(dir: &Path, component: Component) -> Result<Self, Error> {
        let mut weights = Self::default();
        weights.add_folder(dir.join(component.folder()), WeightFiles::of(component), "").map(|()| weights)
    }

    /// Those of a folder whose `files` have other names than a model's.
    pub(crate) fn of_files(dir: &Path, files: WeightFiles) -> Result<Self, Error> {
        let mut weights = Self::default();
        weights.add_folder(dir.to_owned(), files, "").map(|()| weights)
    }

    fn add_folder(&mut self, dir: PathBuf, files: WeightFiles, prefix: &str) -> Result<(), Error> {
        if dir.join(files.single).exists() {
            self.listings.push(dir.join(files.single));
            let (place, entries) = (self.files.len(), self.add_file(dir.join(files.single), files)?);
            self.tensors.extend(entries.into_iter().map(|(name, entry)| (format!("{prefix}{name}"), (place, entry))));
            return Ok(());
        }
        self.listings.push(dir.join(files.index));
        let index = Index::read(&dir, files)?.ok_or_else(|| no_weights(&dir, files))?;
        for (file, names) in index.tensors_by_file {
            let (path, place) = (dir.join(file), self.files.len());
            let mut entries = self.add_file(path.clone(), files)?;
            for name in names {
                let fault = || format!("{} puts the tensor {name} here, but it is missing", files.index);
                let entry = entries.remove(&name).ok_or_else(|| Error::file(&path, fault()))?;
                self.tensors.insert(format!("{prefix}{name}"), (place, entry));
            }
        }
        Ok(())
    }

    fn add_file(
        &mut self,
        path: PathBuf,
        WeightFiles { index, .. }: WeightFiles,
    ) -> Result<HashMap<String, Entry>, Error> {
        // Opening a pipe would wait for ever.
        let file = match path.metadata() {
            Ok(metadata) if metadata.is_file() => File::open(&path).map_err(Error::io(&path))?,
            Ok(_) => return Err(Error::file(&path, "this is not a regular file")),
            Err(e) if e.kind() == ErrorKind::NotFound => {
                return Err(Error::file(&path, format!("{index} lists this file, but it is missing: download it")));
            }
            Err(e) => return Err(Error::io(&path)(e)),
        };
        let entries = header::read(&path, &file)?;
        self.files.push((path, file));
        Ok(entries)
    }

    /// Whether `dir` holds every weight file, sound or not.
    pub fn are_in(dir: &Path) -> Result<bool, Error> {
        for (dir, files) in WeightFiles::places(dir).into_iter().map(|(folder, files)| (dir.join(folder), files)) {
            let has_all = |index: Index| index.files().all(|file| dir.join(file).exists());
            if !dir.join(files.single).exists() && !Index::read(&dir, files)?.is_some_and(has_all) {
                return Ok(false);
            }
        }
        Ok(true)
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

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|(_, entry)| &*entry.shape)
    }

    pub fn is_fp8(&self, name: &str) -> bool {
        self.tensors.get(name).is_some_and(|(_, entry)| entry.dtype == FP8)
    }

    /// The name of every tensor, in no order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// Those that say what the tensors are, below the `dir` that was opened.
    pub(crate) fn file_names(&self, dir: &Path) -> Vec<String> {
        let paths = BTreeSet::from_iter(self.files.iter().map(|(path, _)| path).chain(&self.listings));
        paths.into_iter().map(|path| path.strip_prefix(dir).unwrap_or(path).display().to_string()).collect()
    }

    /// A digest of a sample of every tensor, for peers that know no [`crate::Manifest`].
    pub fn fingerprint(&self) -> Result<String, Error> {
        let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
        for (name, (place, entry)) in BTreeMap::from_iter(&self.tensors) {
            let (path, file) = &self.files[*place];
            let mut sample = vec![0; entry.len().min(SAMPLE_BYTES) as usize];
            let offset = entry.data_offsets[0] + (entry.len() - sample.len() as u64) / 2;
            file.read_exact_at(&mut sample, offset).map_err(Error::io(path))?;
            digest.update(format!("{name:?} {} {:?}", entry.dtype, entry.shape).as_bytes());
            digest.update(&sample);
        }
        Ok(crate::short_digest(digest.finish()))
    }

    /// Maps one tensor. Only the pages that are then read are loaded.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, Error> {
        let (path, file, entry) = self.find(name, shape)?;
        let dtype = entry.dtype().ok_or_else(|| Error::Unsupported {
            path: path.to_owned(),
            reason: format!("the tensor {name} is {}, which is not supported; BF16, F16 and F32 are", entry.dtype),
        })?;
        Tensor::map(file, entry, dtype).map_err(Error::io(path))
    }

    /// Copies one tensor. Unlike a mapping, that is safe from whoever writes the file later.
    pub(crate) fn copy(&self, name: &str, shape: &[usize]) -> Result<(DType, Vec<u8>), Error> {
        let (path, file, entry) = self.find(name, shape)?;
        let dtype =
            entry.dtype().ok_or_else(|| self.fault(name, format!("is {}, not BF16, F16 or F32", entry.dtype)))?;
        let mut bytes = vec![0; entry.len() as usize];
        file.read_exact_at(&mut bytes, entry.data_offsets[0]).map_err(Error::io(path))?;
        Ok((dtype, bytes))
    }

    /// Maps one tensor of packed integers or of indices.
    pub fn integers(&self, name: &str, shape: &[usize]) -> Result<Integers, Error> {
        let (path, file, entry) = self.find(name, shape)?;
        if entry.dtype != WORDS {
            return Err(self.fault(name, format!("is {}, and its format calls for {WORDS}", entry.dtype)));
        }
        Integers::map(file, entry).map_err(Error::io(path))
    }

    pub fn fp8(&self, name: &str, shape: &[usize]) -> Result<ByteTensor, Error> {
        self.of_bytes(name, shape, FP8)
    }

    /// Maps one tensor of unsigned bytes.
    pub fn bytes(&self, name: &str, shape: &[usize]) -> Result<ByteTensor, Error> {
        self.of_bytes(name, shape, BYTES)
    }

    fn of_bytes(&self, name: &str, shape: &[usize], dtype: &str) -> Result<ByteTensor, Error> {
        let (path, file, entry) = self.find(name, shape)?;
        if entry.dtype != dtype {
            return Err(self.fault(name, format!("is {}, and its format calls for {dtype}", entry.dtype)));
        }
        ByteTensor::map(file, entry).map_err(Error::io(path))
    }

    /// An error that names a tensor and the file that it is, or should be, in.
    pub fn fault(&self, name: &str, fault: impl std::fmt::Display) -> Error {
        let path = self.tensors.get(name).map_or(&self.listings[0], |(place, _)| &self.files[*place].0);
        Error::file(path, format!("the tensor {name} {fault}"))
    }

    fn find(&self, name: &str, shape: &[usize]) -> Result<(&Path, &File, &Entry), Error> {
        let absent = || self.fault(name, "is missing, and config.json calls for it");
        let (place, entry) = self.tensors.get(name).ok_or_else(absent)?;
        if entry.shape != shape {
            return Err(self.fault(name, format!("has the shape {:?}, but config.json implies {shape:?}", entry.shape)));
        }
        let (path, file) = &self.files[*place];
        Ok((path, file, entry))
    }
}

fn no_weights(dir: &Path, WeightFiles { single, index }: WeightFiles) -> Error {
    let names = dir.read_dir().into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let names: Vec<String> = names.collect();
    let advice = match names.iter().filter(|name| name.ends_with(".safetensors")).collect::<Vec<_>>()[..] {
        [] if names.iter().any(|name| name.starts_with("pytorch_model") && name.ends_with(".bin")) => {
            convert_pickles(&dir.to_string_lossy())
        }
        [] => "download the model's safetensors weights into it".to_owned(),
        [only] => format!("if {only} holds the whole model, rename it to {single}"),
        _ => "download the index that lists its safetensors files".to_owned(),
    };
    Error::file(dir, format!("this folder has neither {single} nor {index}; {advice}"))
}
