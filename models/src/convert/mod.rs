//! Converts a transformers checkpoint (config.json, tokenizer.json, safetensors) to a GGUF file.

mod config;
mod encoder_tokenizers;
mod layers;
mod names;
mod pooling;
mod rope;
mod rows;
mod sources;
mod tokenizer;

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::path::Path;

use config::CheckpointConfig;
use memmap2::Mmap;
use safetensors::SafeTensors;
use sha2::{Digest, Sha256};
use sources::{Source, Stored};

use crate::checkpoint::{input_files, weight_files};
use crate::error::{Error, Result, invalid};
use crate::gguf::{self, Metadata, TensorEntry};
use crate::model::POOLINGS;
use crate::{Blueprint, Classifier, DType, Outline, Role, TensorSpec, files};

/// An encoder's activations have outliers that eight bits serve badly, and encoders are small.
fn usual_type(config: &crate::Config) -> DType {
    if config.family.is_encoder() { DType::F16 } else { DType::Q8_0 }
}

/// What the checkpoint in `folder` would convert to. Only its config.json is read.
pub(crate) fn blueprint(folder: &Path, name: &str) -> Result<Blueprint> {
    blueprint_of(&CheckpointConfig::read(folder)?, name)
}

fn blueprint_of(checkpoint: &CheckpointConfig, name: &str) -> Result<Blueprint> {
    let mut config = checkpoint.runnable()?;
    // Only its name tells Qwen3-Reranker from any other Qwen3. Its score is the odds of "yes" against "no".
    if config.family.architecture == "qwen3" && name.to_lowercase().contains("qwen3-reranker") {
        (config.classifier, config.tied) = (Some(Classifier { labels: 2, has_pooler: false }), true);
    }
    let dtype = usual_type(&config);
    let mut blueprint = Blueprint::uniform(name, config, dtype);
    if checkpoint.has_mxfp4_experts() {
        let experts = blueprint.tensors.iter_mut().filter(|spec| spec.experts.is_some());
        experts.for_each(|spec| *spec = spec.stored_as(DType::Mxfp4));
    }
    Ok(blueprint)
}

pub(crate) fn outline(folder: &Path, name: &str) -> Result<Outline> {
    let config = CheckpointConfig::read(folder)?;
    let obstacle = match blueprint_of(&config, name) {
        Ok(blueprint) => {
            let has_tokenizer = folder.join("tokenizer.json").is_file();
            let obstacle = has_tokenizer
                .then(|| tokenizer::add(&mut Metadata::default(), folder, &config, &blueprint.config).err())
                .flatten();
            return Ok(Outline::of(blueprint, obstacle.map(Error::into_cause)));
        }
        Err(obstacle) => obstacle.into_cause(),
    };
    let mut blueprint =
        Blueprint::uniform(name, config.nearest_llama().map_err(Error::in_file(folder))?, DType::Q8_0);
    blueprint.tensors.retain(|spec| config.has_gate() || spec.role != Role::Gate);
    Ok(Outline::of(blueprint, Some(obstacle)))
}

/// A checkpoint whose tensors have all been found and checked.
pub(crate) struct Checkpoint {
    folder: Box<Path>,
    config: CheckpointConfig,
    blueprint: Blueprint,
    shards: Vec<Mmap>,
    stored: HashMap<String, Stored>,
    /// For each of the blueprint's tensors.
    sources: Vec<Vec<Source>>,
    fingerprint: String,
}

impl Checkpoint {
    pub fn open(folder: &Path, name: &str) -> Result<Self> {
        let config = CheckpointConfig::read(folder)?;
        let blueprint = blueprint_of(&config, name)?;
        let weights = weight_files(folder)?;
        let (mut shards, mut stored) = (Vec::new(), HashMap::new());
        for path in weights.iter().map(|name| folder.join(name)) {
            let map = files::map(&path)?;
            let (header, index) = SafeTensors::read_metadata(&map)
                .map_err(|cause| invalid!("{} is truncated or corrupt: {cause}", path.display()))?;
            let data = size_of::<u64>() + header;
            stored.extend(index.tensors().into_iter().map(|(name, info)| {
                let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
                (name, Stored { shard: shards.len(), dtype: info.dtype, shape: info.shape.clone(), bytes })
            }));
            shards.push(map);
        }
        let sources =
            sources::find(&blueprint, &stored, config.position_offset()).map_err(Error::in_file(folder))?;
        Ok(Self {
            fingerprint: fingerprint(folder),
            folder: folder.into(),
            config,
            blueprint,
            shards,
            stored,
            sources,
        })
    }

    /// Changes whenever one of the checkpoint's files does.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// The name of its matrices' type, in lower case.
    pub fn type_name(&self) -> String {
        gguf::type_name(usual_type(&self.blueprint.config)).to_lowercase()
    }

    fn metadata(&self) -> Result<Metadata> {
        let mut metadata = self.blueprint.config.to_metadata(&self.blueprint.name);
        // `LLAMA_FTYPE_MOSTLY_F16` or `LLAMA_FTYPE_MOSTLY_Q8_0`.
        metadata.set_count(
            "general.file_type",
            if usual_type(&self.blueprint.config) == DType::F16 { 1 } else { 7 },
        );
        tokenizer::add(&mut metadata, &self.folder, &self.config, &self.blueprint.config)?;
        let config = &self.blueprint.config;
        let pooling = if config.classifier.is_some() { Some("rank") } else { pooling::read(&self.folder)? };
        if let Some(index) = POOLINGS.iter().position(|name| Some(*name) == pooling) {
            metadata.set_count(&format!("{}.pooling_type", config.family.architecture), index + 1);
        }
        Ok(metadata)
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let metadata = self.metadata().map_err(io::Error::other)?;
        self.check_values().map_err(Error::in_file(&self.folder)).map_err(io::Error::other)?;
        let label_rows = self.label_rows(&metadata).map_err(io::Error::other)?;
        let (tensors, divisors) = (
            &self.blueprint.tensors,
            self.config.rope_divisors(&self.blueprint.config).map_err(io::Error::other)?,
        );
        let extra = divisors.iter().map(|(name, values)| TensorEntry {
            name: (*name).into(),
            dtype: DType::F32,
            rows: 1,
            cols: values.len(),
            matrices: None,
        });
        let entries = Vec::from_iter(tensors.iter().map(TensorSpec::entry).chain(extra));
        gguf::write(out, &metadata, &entries, |tensor, row| match tensors.get(tensor) {
            Some(spec) if spec.role == Role::Classifier && !spec.is_bias => {
                self.row(spec, &self.sources[tensor][0], label_rows.get(row).copied().unwrap_or(row))
            }
            Some(spec) => self.row(spec, &self.sources[tensor][row / spec.rows], row % spec.rows),
            None => gguf::quantize(DType::F32, &divisors[tensor - tensors.len()].1),
        })
    }

    fn check_values(&self) -> Result<()> {
        let used =
            BTreeMap::from_iter(self.sources.iter().flatten().map(|source| (&source.name, source.dtype)));
        for (name, dtype) in used {
            if dtype == DType::Mxfp4 {
                let exponents = name.replace("_blocks", "_scales");
                if self.stored.get(&exponents).map(|stored| 16 * stored.bytes.len())
                    != Some(self.bytes(name).len())
                {
                    return Err(invalid!("{exponents:?} must have a byte for each block of {name:?}"));
                }
                continue;
            }
            gguf::check_finite(name, dtype, self.bytes(name))?;
        }
        Ok(())
    }

    /// For a decoder that reranks, the rows of the output head that become its classifier.
    fn label_rows(&self, metadata: &Metadata) -> Result<Vec<usize>> {
        let config = &self.blueprint.config;
        let labels: &[&str] =
            if config.classifier.is_some() && !config.family.is_encoder() { &["yes", "no"] } else { &[] };
        let tokens = metadata.texts("tokenizer.ggml.tokens")?.unwrap_or_default();
        let row = |label: &&str| {
            tokens
                .iter()
                .position(|token| token == label)
                .ok_or_else(|| invalid!("the reranker has no token {label:?}"))
        };
        labels.iter().map(row).collect()
    }

    /// Encoded for the file.
    fn row(&self, spec: &TensorSpec, source: &Source, row: usize) -> Vec<u8> {
        let bytes = self.bytes(&source.name);
        if source.dtype == DType::Mxfp4 {
            return rows::read_mxfp4(
                spec,
                source,
                bytes,
                self.bytes(&source.name.replace("_blocks", "_scales")),
                row,
            );
        }
        gguf::quantize(spec.dtype, &rows::read(spec, &self.blueprint.config, source, bytes, row))
    }

    fn bytes(&self, name: &str) -> &[u8] {
        let Stored { shard, bytes, .. } = &self.stored[name];
        &self.shards[*shard][bytes.clone()]
    }
}

fn fingerprint(folder: &Path) -> String {
    let mut hasher = Sha256::new();
    for path in input_files(folder).iter().filter_map(|path| path.canonicalize().ok()) {
        let state = path.metadata().ok().map(|metadata| (metadata.len(), metadata.modified().ok()));
        hasher.update(format!("{path:?} {state:?}"));
    }
    files::hex(&hasher.finalize()[..6])
}
