//! Reads the YAML that users keep in Git, and refuses what the API server would refuse.

mod check;
mod documents;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};
use walkdir::{DirEntry, WalkDir};

use super::schema::Kind;
use super::{CouchAccount, TimeBoxRestore, TimeBoxedCollection};

const LARGEST_FILE: u64 = 64 << 20;
const MOST_PROBLEMS_SHOWN: usize = 50;

/// A namespace and a name.
pub type Key = (String, String);

/// Everything that is wrong with the files, one problem a line.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct Problems(pub Vec<String>);

#[derive(Debug, Default)]
pub struct Manifests {
    pub accounts: BTreeMap<Key, CouchAccount>,
    pub collections: BTreeMap<Key, TimeBoxedCollection>,
    pub restores: BTreeMap<Key, TimeBoxRestore>,
    /// Every version that the files hold of each ConfigMap. Few of them are ever asked for.
    config_maps: BTreeMap<Key, Vec<Value>>,
}

impl Manifests {
    /// Reads files, directories and `-` for stdin. Objects that name no namespace get `namespace`.
    pub fn read(paths: &[PathBuf], namespace: &str) -> Result<Self, Problems> {
        let mut reader = Reader::new(namespace);
        for path in paths {
            if path == Path::new("-") {
                reader.add_file("stdin", Ok(std::io::stdin()));
            } else if path.is_dir() {
                reader.add_directory(path);
            } else {
                reader.add_file(&path.display().to_string(), std::fs::File::open(path));
            }
        }
        reader.finish()
    }

    pub fn parse(text: &str, namespace: &str) -> Result<Self, Problems> {
        let mut reader = Reader::new(namespace);
        reader.add_file("text", Ok(text.as_bytes()));
        reader.finish()
    }

    /// The text under each key of a ConfigMap, or why it cannot be had.
    pub fn design_docs(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<BTreeMap<String, String>, String> {
        let what = format!("ConfigMap {namespace}/{name}");
        let versions = self.config_maps.get(&(namespace.into(), name.into()));
        match versions.map(Vec::as_slice) {
            Some([object]) => serde_json::from_value::<ConfigMap>(object.clone())
                .map(super::resolve::texts)
                .map_err(|error| format!("{what} is not valid: {error}")),
            Some(_) => Err(format!("the files hold several versions of {what}")),
            None => Err(format!("the files hold no valid {what}; add it with -f")),
        }
    }
}

struct Reader<'a> {
    namespace: &'a str,
    manifests: Manifests,
    /// The spec of each object, and where it was found.
    seen: BTreeMap<(&'static str, Key), (Value, String)>,
    problems: Vec<String>,
}

impl<'a> Reader<'a> {
    fn new(namespace: &'a str) -> Self {
        Self {
            namespace,
            manifests: Manifests::default(),
            seen: BTreeMap::new(),
            problems: Vec::new(),
        }
    }

    fn finish(mut self) -> Result<Manifests, Problems> {
        let hidden = self.problems.len().saturating_sub(MOST_PROBLEMS_SHOWN);
        if hidden > 0 {
            self.problems.truncate(MOST_PROBLEMS_SHOWN);
            self.problems.push(format!("and {hidden} more problems"));
        }
        match self.problems.is_empty() {
            true => Ok(self.manifests),
            false => Err(Problems(self.problems)),
        }
    }

    fn add_directory(&mut self, directory: &Path) {
        let is_visible = |entry: &DirEntry| {
            entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
        };
        let is_manifest = |path: &Path| {
            let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
            matches!(extension.to_str(), Some("yaml" | "yml" | "json")) && !path.is_dir()
        };
        let entries = WalkDir::new(directory).sort_by_file_name().into_iter();
        for entry in entries.filter_entry(is_visible) {
            match entry.as_ref().map(DirEntry::path) {
                Ok(path) if is_manifest(path) => {
                    self.add_file(&path.display().to_string(), std::fs::File::open(path));
                }
                Ok(_) => {}
                Err(error) => self.problems.push(error.to_string()),
            }
        }
    }

    fn add_file(&mut self, name: &str, file: std::io::Result<impl Read>) {
        let text = file.and_then(|file| {
            let mut limited = file.take(LARGEST_FILE + 1);
            let text = super::read_text(&mut limited);
            match limited.limit() {
                0 => Err(std::io::Error::other("it is larger than 64 MiB")),
                _ => text,
            }
        });
        let text = match text {
            Ok(text) => text,
            Err(error) => return self.problems.push(format!("cannot read {name}: {error}")),
        };
        for (line, objects) in documents::read(&text) {
            let place = format!("{name}:{line}");
            match objects {
                Ok(objects) => objects.into_iter().for_each(|it| self.add(&place, it)),
                Err(error) => self.problems.push(format!("{place}: {error}")),
            }
        }
    }

    fn add(&mut self, place: &str, mut object: Value) {
        let metadata = &object["metadata"];
        let namespace = metadata["namespace"].as_str().filter(|it| !it.is_empty());
        let name = metadata["name"].as_str().unwrap_or_default();
        let key: Key = (namespace.unwrap_or(self.namespace).into(), name.into());
        if object["kind"] == "ConfigMap" {
            let versions = self.manifests.config_maps.entry(key).or_default();
            // A second version is enough to know that it is unclear which one is meant.
            if versions.len() < 2 && !versions.contains(&object) {
                versions.push(object);
            }
            return;
        }
        if !documents::is_ours(&object) {
            return;
        }
        let kind = object["kind"].as_str().unwrap_or("object");
        let title = format!("{place}: {kind} {}", key.1);
        let outcome = check::admit(&mut object).and_then(|kind| {
            object["metadata"]["namespace"] = json!(key.0);
            self.keep(kind, key, place, object).map_err(|it| vec![it])
        });
        let problems = outcome.err().into_iter().flatten();
        self.problems
            .extend(problems.map(|problem| format!("{}: {problem}", title.trim_end())));
    }

    fn keep(&mut self, kind: Kind, key: Key, place: &str, object: Value) -> Result<(), String> {
        let first = (object["spec"].clone(), place.to_owned());
        let (spec, other) = self.seen.entry((kind.name(), key.clone())).or_insert(first);
        if *spec != object["spec"] {
            return Err(format!(
                "differs from the one at {other}; give one environment's files, or the output of \
                 kustomize build"
            ));
        }
        let manifests = &mut self.manifests;
        match kind {
            Kind::Account => drop(manifests.accounts.insert(key, typed(object)?)),
            Kind::Restore => drop(manifests.restores.insert(key, typed(object)?)),
            Kind::Collection => {
                let collection: TimeBoxedCollection = typed(object)?;
                collection.policy("any").map_err(|it| it.to_string())?;
                manifests.collections.insert(key, collection);
            }
        }
        Ok(())
    }
}

fn typed<T: serde::de::DeserializeOwned>(object: Value) -> Result<T, String> {
    serde_path_to_error::deserialize(object).map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests;
