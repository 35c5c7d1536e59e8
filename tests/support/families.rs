//! A small random model of each family, with what sets it apart.

use plateau_models::synthetic::{TINY, tiny_families};
use plateau_models::{Blueprint, DType};

pub fn all_families() -> Vec<Blueprint> {
    let models = [("llama", TINY.config())].into_iter().chain(tiny_families(TINY));
    models.map(|(name, config)| Blueprint::uniform(name, config, DType::Q8_0)).collect()
}

/// Those that generate text.
pub fn families() -> Vec<Blueprint> {
    all_families().into_iter().filter(|family| family.config.generates()).collect()
}

pub fn family(name: &str) -> Blueprint {
    all_families().into_iter().find(|family| family.name == name).unwrap()
}
