//! The LoRA adapters by name: those that a model started with, and the loads and unloads since.
//!
//! Routers pass the loads and unloads to one another, and each keeps the latest under every name. So a call to one
//! router soon holds for all, with or without Redis.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use shardfleet_proto::shard::AdapterChange;

use super::{Catalog, Model};
use crate::{error::Error, sequence::Adapter, sync::lock};

const MAX_LOADED: usize = 4096;
/// Unloads are remembered so that no router can bring an adapter back. Beyond this many changes, the oldest go.
const MAX_CHANGES: usize = 2 * MAX_LOADED;

#[derive(Clone, PartialEq)]
struct Change {
    /// The served name and the id of the base model. A new revision of it keeps its adapters.
    model: (String, String),
    adapter: Option<Arc<Adapter>>,
    time: u64,
}

#[derive(Default)]
pub(super) struct AdapterChanges {
    by_name: BTreeMap<String, Change>,
    /// Rises with each change.
    version: u64,
}

impl AdapterChanges {
    fn find(&self, model: &Model, name: &str) -> Option<Arc<Adapter>> {
        match self.by_name.get(name) {
            Some(Change { model: (base, id), adapter, .. }) if (base, id) == (&model.key.name, &model.key.model_id) => {
                adapter.clone()
            }
            _ => model.adapters.iter().find(|adapter| adapter.name == name).cloned(),
        }
    }

    /// Gives whether it was news.
    fn merge(&mut self, name: String, change: Change) -> bool {
        // Two routers may give one time to two changes, and all must then choose alike.
        let order = |it: &Change| (it.time, it.adapter.as_ref().map(|adapter| adapter.digest.clone()));
        if self.by_name.get(&name).is_some_and(|known| order(known) >= order(&change)) {
            return false;
        }
        self.by_name.insert(name.clone(), change);
        if self.by_name.len() > MAX_CHANGES {
            let oldest = self.by_name.iter().min_by_key(|(_, it)| (it.adapter.is_some(), it.time));
            let oldest = oldest.expect("there are changes").0.clone();
            self.by_name.remove(&oldest);
        }
        let is_kept = self.by_name.contains_key(&name);
        self.version += u64::from(is_kept);
        is_kept
    }
}

impl Catalog {
    /// Each revision of a model that has an adapter of this name, with that adapter.
    pub(super) fn adapted(&self, name: &str) -> Vec<(Arc<Model>, Arc<Adapter>)> {
        let (models, changes) = (self.models(), lock(&self.adapter_changes));
        models.into_iter().filter_map(|model| changes.find(&model, name).map(|adapter| (model, adapter))).collect()
    }

    /// In the order of the alphabet.
    pub fn adapter_names(&self) -> Vec<String> {
        let (models, changes) = (self.models(), lock(&self.adapter_changes));
        let started = models.iter().flat_map(|model| &model.adapters).map(|adapter| &adapter.name);
        let is_served = |name: &&String| models.iter().any(|model| changes.find(model, name).is_some());
        let names = std::collections::BTreeSet::from_iter(started.chain(changes.by_name.keys()).filter(is_served));
        names.into_iter().cloned().collect()
    }

    /// Serves the adapter in `source`, a folder or a hub id. With no `base`, it is for the one model that has slots.
    pub async fn load_adapter(
        &self,
        name: &str,
        source: &str,
        base: Option<&str>,
        replaces: bool,
    ) -> Result<(), Error> {
        Adapter::check_name(name).map_err(|rule| Error::invalid("lora_name", rule))?;
        let check = || {
            if self.names().iter().chain(self.launches().keys()).any(|other| other == name) {
                return Err(Error::invalid("lora_name", "is the name of a model: choose another"));
            }
            match self.adapted(name).pop() {
                Some(_) if !replaces => {
                    Err(Error::invalid("lora_name", "is loaded already: unload it, or set `load_inplace` to true"))
                }
                None if self.adapter_names().len() >= MAX_LOADED => Err(Error::invalid(
                    "lora_name",
                    format!("would be more than the {MAX_LOADED} adapters allowed: unload one"),
                )),
                known => Ok(known.map(|(model, _)| model)),
            }
        };
        let model = match check()? {
            Some(model) => model,
            None => self.base_model(base)?,
        };
        let (Some(open), rank @ 1..) = (&model.open_adapter, model.accepting()?.max_adapter_rank) else {
            return Err(no_slots());
        };
        let opened = open(name.to_owned(), source.to_owned(), rank as usize).await;
        let adapter = opened.map_err(|cause| Error::invalid("lora_path", format!("cannot be loaded: {cause}")))?;
        check()?;
        tracing::info!(adapter = name, model = model.key.name, digest = adapter.digest, "loaded an adapter");
        self.change(name, &model, Some(Arc::new(adapter)));
        Ok(())
    }

    fn base_model(&self, name: Option<&str>) -> Result<Arc<Model>, Error> {
        let mut able = self.models();
        able.retain(|model| model.group().is_ok_and(|group| group.adapter_slots > 0));
        let is_named = |model: &Arc<Model>, name| model.key.model_id == name || model.names().any(|own| own == name);
        match (&able[..], name) {
            ([], _) => self.model(None)?.accepting().and(Err(no_slots())),
            (_, Some(name)) => able.iter().find(|model| is_named(model, name)).cloned().ok_or_else(|| {
                Error::invalid("base_model_name", "is not a served model that was started with --enable-lora")
            }),
            ([first, ..], None) if able.iter().all(|model| model.key.name == first.key.name) => {
                self.model(Some(&first.key.name))
            }
            _ => Err(Error::invalid("base_model_name", "is needed, since several models take adapters")),
        }
    }

    /// Requests that have begun with it go on.
    pub fn unload_adapter(&self, name: &str) -> Result<(), Error> {
        if self.names().iter().any(|other| other == name) {
            return Err(Error::invalid("lora_name", "is a model and not an adapter: DELETE /v1/models/NAME stops it"));
        }
        let unknown = || Error::UnknownModel { asked: name.to_owned(), served: self.served_names() };
        let (model, _) = self.adapted(name).pop().ok_or_else(unknown)?;
        tracing::info!(adapter = name, model = model.key.name, "unloaded an adapter");
        self.change(name, &model, None);
        Ok(())
    }

    fn change(&self, name: &str, model: &Model, adapter: Option<Arc<Adapter>>) {
        let mut changes = lock(&self.adapter_changes);
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64);
        // Later than the last change under the name, whatever the clock of the router that made that.
        let time = changes.by_name.get(name).map_or(now, |last| now.max(last.time + 1));
        changes.merge(
            name.to_owned(),
            Change { model: (model.key.name.clone(), model.key.model_id.clone()), adapter, time },
        );
        self.changes.send_replace(());
    }

    /// For another router, which has been `told` of those up to some version. Empty if there is no news.
    pub fn adapter_changes(&self, told: &mut u64) -> Vec<AdapterChange> {
        let changes = lock(&self.adapter_changes);
        let has_news = std::mem::replace(told, changes.version) != changes.version;
        let encode = |(name, change): (&String, &Change)| {
            let ((model, model_id), adapter) = (change.model.clone(), change.adapter.as_deref().map(Into::into));
            AdapterChange { name: name.clone(), model, model_id, adapter, time: change.time }
        };
        if has_news { changes.by_name.iter().map(encode).collect() } else { Vec::new() }
    }

    pub fn merge_adapter_changes(&self, heard: Vec<AdapterChange>) {
        let mut changes = lock(&self.adapter_changes);
        for AdapterChange { name, model, model_id, adapter, time } in heard {
            let adapter = adapter.map(|adapter| Arc::new(adapter.into()));
            if changes.merge(name, Change { model: (model, model_id), adapter, time }) {
                self.changes.send_replace(());
            }
        }
    }
}

fn no_slots() -> Error {
    Error::invalid(
        "lora_name",
        "cannot be loaded, since the model has no room for adapters: start it with --enable-lora",
    )
}
