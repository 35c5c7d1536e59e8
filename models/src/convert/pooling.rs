//! How a sentence-transformers checkpoint turns hidden states into one vector.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value as Json;

use crate::error::{Result, unsupported};
use crate::files;

#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

/// The flags of a pooling module, and llama.cpp's name for each mode.
const MODES: [(&str, &str); 3] = [
    ("pooling_mode_mean_tokens", "mean"),
    ("pooling_mode_cls_token", "cls"),
    ("pooling_mode_lasttoken", "last"),
];

/// `None` if the folder is not a sentence-transformers model.
pub(super) fn read(folder: &Path) -> Result<Option<&'static str>> {
    let path = folder.join("modules.json");
    if !path.is_file() {
        return Ok(None);
    }
    let mut pooling = None;
    for Module { path: subfolder, class } in files::read_json::<Vec<Module>>(&path)? {
        match class.rsplit('.').next() {
            Some("Transformer" | "Normalize") => {}
            Some("Pooling") if files::is_plain_name(&subfolder) => {
                pooling = Some(mode(&folder.join(subfolder).join("config.json"))?);
            }
            _ => return Err(unsupported!("{}: the module {class:?} is not supported", path.display())),
        }
    }
    Ok(pooling)
}

fn mode(path: &Path) -> Result<&'static str> {
    let config: Json = files::read_json(path)?;
    let is_on = |(key, value): &(&String, &Json)| key.starts_with("pooling_mode_") && **value == true;
    let flags =
        Vec::from_iter(config.as_object().into_iter().flatten().filter(is_on).map(|(key, _)| key.as_str()));
    // Newer versions name the mode in one key.
    let named = config["pooling_mode"].as_str().map(|name| name.trim_end_matches("token"));
    let found = MODES.into_iter().find(|(flag, name)| flags == [*flag] || named == Some(name));
    found.map(|(_, name)| name).ok_or_else(|| {
        unsupported!("{}: only one of mean, CLS and last-token pooling is supported", path.display())
    })
}
