//! The files of a transformers checkpoint.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::error::{Result, invalid};
use crate::files::{self, is_plain_name};

const WEIGHT_INDEX: &str = "model.safetensors.index.json";
pub(crate) const OPTIONAL_FILES: [&str; 5] = [
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    WEIGHT_INDEX,
];

/// What sentence-transformers adds to a checkpoint, to say how its hidden states are pooled.
pub(crate) const POOLING_FILES: [&str; 2] = ["modules.json", "1_Pooling/config.json"];

pub(crate) fn weight_files(folder: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let path = folder.join(WEIGHT_INDEX);
    if !path.is_file() {
        return Ok(["model.safetensors".into()].into());
    }
    let names: BTreeSet<String> = files::read_json::<Index>(&path)?.weight_map.into_values().collect();
    match names.iter().find(|name| !is_plain_name(name)) {
        Some(name) => Err(invalid!("{} lists {name:?}, which is not a file beside it", path.display())),
        None => Ok(names),
    }
}

/// Every file that a conversion reads, if it is there.
pub(crate) fn input_files(folder: &Path) -> Vec<PathBuf> {
    let weights = weight_files(folder).unwrap_or_default();
    let names = ["config.json", "tokenizer.json"].into_iter().chain(OPTIONAL_FILES).chain(POOLING_FILES);
    names.chain(weights.iter().map(String::as_str)).map(|name| folder.join(name)).collect()
}
