//! `model.safetensors.index.json`, which says which file holds each tensor.

use std::{
    collections::BTreeMap,
    path::{self, Path},
};

use crate::{
    Error,
    json::{self, Settings},
    pipeline::{self, Component},
};

/// What a library calls the one file of a model's weights, and the index of several.
#[derive(Clone, Copy)]
pub(crate) struct WeightFiles {
    pub single: &'static str,
    pub index: &'static str,
}

impl WeightFiles {
    pub const TRANSFORMERS: Self = Self { single: "model.safetensors", index: "model.safetensors.index.json" };
    pub const DIFFUSERS: Self =
        Self { single: "diffusion_pytorch_model.safetensors", index: "diffusion_pytorch_model.safetensors.index.json" };

    pub fn of(component: Component) -> Self {
        match component {
            Component::Clip | Component::T5 => Self::TRANSFORMERS,
            Component::Transformer | Component::Vae => Self::DIFFUSERS,
        }
    }

    /// Where the model in `dir` has weights: each folder as the start of a relative path, and what its files are called.
    pub fn places(dir: &Path) -> Vec<(String, Self)> {
        match pipeline::is_in(dir) {
            true => Component::ALL.map(|it| (format!("{}/", it.folder()), Self::of(it))).into(),
            false => vec![(String::new(), Self::TRANSFORMERS)],
        }
    }
}

/// Each file stays open, and the largest published models have a few hundred.
const MAX_FILES: usize = 900;

pub(crate) struct Index {
    /// Every file name is a relative path that stays inside the folder.
    pub tensors_by_file: BTreeMap<String, Vec<String>>,
}

impl Index {
    pub fn read(dir: &Path, names: WeightFiles) -> Result<Option<Self>, Error> {
        let path = dir.join(names.index);
        let Some(object) = json::read(&path)? else { return Ok(None) };
        let settings = Settings { path: &path, object: &object };
        let map: BTreeMap<&str, &str> = settings.get("weight_map")?.ok_or_else(|| settings.missing("weight_map"))?;
        let mut tensors_by_file = BTreeMap::<_, Vec<_>>::new();
        for (tensor, file) in map {
            let file = file.trim_start_matches("./");
            if !stays_inside(file) {
                return Err(settings.invalid(format!("the path {file:?} of {tensor} leaves the model's folder")));
            }
            if !file.ends_with(".safetensors") {
                return Err(settings.invalid(format!("the file {file:?} of {tensor} is not a .safetensors file")));
            }
            tensors_by_file.entry(file.to_owned()).or_default().push(tensor.to_owned());
        }
        match tensors_by_file.len() {
            1..=MAX_FILES => Ok(Some(Self { tensors_by_file })),
            count => Err(settings.invalid(format!("weight_map must name from 1 to {MAX_FILES} files, not {count}"))),
        }
    }

    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.tensors_by_file.keys().map(String::as_str)
    }
}

/// Whether joining `path` to a folder names something below it. Links are allowed: the hub's cache is made of them.
pub(crate) fn stays_inside(path: &str) -> bool {
    !path.is_empty()
        && !path.contains(['\\', '\0'])
        && Path::new(path).components().all(|part| matches!(part, path::Component::Normal(_)))
}
