//! Converts a transformers checkpoint (config.json, tokenizer.json, safetensors) to a q8_0 GGUF file.

mod config;
mod tokenizer;

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use config::CheckpointConfig;
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::blueprint::ROPE_FACTORS;
use crate::checkpoint::{input_files, weight_files};
use crate::error::{Error, Result, invalid, unsupported};
use crate::gguf::{self, Metadata, TensorEntry};
use crate::{Blueprint, DType, Outline, Role, TensorSpec, files};

/// `LLAMA_FTYPE_MOSTLY_Q8_0`.
const FILE_TYPE: usize = 7;

/// What the checkpoint in `folder` would convert to. Only its config.json is read.
pub(crate) fn blueprint(folder: &Path, name: &str) -> Result<Blueprint> {
    Ok(Blueprint::uniform(name, CheckpointConfig::read(folder)?.runnable()?, DType::Q8_0))
}

pub(crate) fn outline(folder: &Path, name: &str) -> Result<Outline> {
    let config = CheckpointConfig::read(folder)?;
    let mut blueprint =
        Blueprint::uniform(name, config.shape().map_err(Error::in_file(folder))?, DType::Q8_0);
    blueprint.tensors.retain(|spec| config.has_gate() || spec.role != Role::Gate);
    Ok(Outline::of(blueprint, config.obstacle().map(|obstacle| obstacle.to_string())))
}

struct Stored {
    shard: usize,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Range<usize>,
}

/// A checkpoint whose tensors have all been found and checked.
pub(crate) struct Checkpoint {
    folder: Box<Path>,
    config: CheckpointConfig,
    blueprint: Blueprint,
    shards: Vec<Mmap>,
    /// The source of each of the blueprint's tensors.
    sources: Vec<(DType, Stored)>,
    fingerprint: String,
}

impl Checkpoint {
    pub fn open(folder: &Path, name: &str) -> Result<Self> {
        let config = CheckpointConfig::read(folder)?;
        let blueprint = Blueprint::uniform(name, config.runnable()?, DType::Q8_0);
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
        let sources = match_tensors(&blueprint, stored).map_err(Error::in_file(folder))?;
        Ok(Self {
            fingerprint: fingerprint(folder),
            folder: folder.into(),
            config,
            blueprint,
            shards,
            sources,
        })
    }

    /// Changes whenever one of the checkpoint's files does.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    fn metadata(&self) -> Result<Metadata> {
        let mut metadata = self.blueprint.config.to_metadata(&self.blueprint.name);
        metadata.set_count("general.file_type", FILE_TYPE);
        tokenizer::add(&mut metadata, &self.folder, &self.config, self.blueprint.config.vocab)?;
        Ok(metadata)
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let metadata = self.metadata().map_err(io::Error::other)?;
        for (spec, (dtype, stored)) in self.blueprint.tensors.iter().zip(&self.sources) {
            let checked = gguf::check_finite(&spec.checkpoint_name(), *dtype, self.bytes(stored));
            checked.map_err(Error::in_file(&self.folder)).map_err(io::Error::other)?;
        }
        let mut entries: Vec<_> = self.blueprint.tensors.iter().map(TensorSpec::entry).collect();
        let factors = self.config.rope_factors(&self.blueprint.config).unwrap_or_default();
        if !factors.is_empty() {
            entries.push(TensorEntry {
                name: ROPE_FACTORS.into(),
                dtype: DType::F32,
                rows: 1,
                cols: factors.len(),
            });
        }
        gguf::write(out, &metadata, &entries, |tensor, row| match self.blueprint.tensors.get(tensor) {
            Some(spec) => gguf::quantize(spec.dtype, &self.row(spec, &self.sources[tensor], row)),
            None => gguf::quantize(DType::F32, &factors),
        })
    }

    fn row(&self, spec: &TensorSpec, (dtype, stored): &(DType, Stored), mut row: usize) -> Vec<f32> {
        if matches!(spec.role, Role::Query | Role::Key) {
            // transformers rotates element i of a head with element i + half; GGUF rotates neighbours.
            let size = self.blueprint.config.head_dim;
            let (head, element) = (row / size, row % size);
            row = head * size + element / 2 + element % 2 * (size / 2);
        }
        let width = gguf::row_bytes(*dtype, spec.cols);
        gguf::dequantize(*dtype, &self.bytes(stored)[row * width..][..width])
    }

    fn bytes(&self, stored: &Stored) -> &[u8] {
        &self.shards[stored.shard][stored.bytes.clone()]
    }
}

fn match_tensors(blueprint: &Blueprint, mut stored: HashMap<String, Stored>) -> Result<Vec<(DType, Stored)>> {
    let source = |spec: &TensorSpec| {
        let name = spec.checkpoint_name();
        let tensor = stored.remove(&name).ok_or_else(|| invalid!("the tensor {name:?} is missing"))?;
        let expected = &[spec.rows, spec.cols][usize::from(spec.role.is_norm())..];
        if tensor.shape != expected {
            return Err(invalid!(
                "{name:?} has the shape {:?}, but config.json makes it {expected:?}",
                tensor.shape
            ));
        }
        match tensor.dtype {
            Dtype::F32 => Ok((DType::F32, tensor)),
            Dtype::F16 => Ok((DType::F16, tensor)),
            Dtype::BF16 => Ok((DType::BF16, tensor)),
            other => {
                Err(unsupported!("{name:?} has the type {other}; only F32, F16 and BF16 can be converted"))
            }
        }
    };
    let sources = blueprint.tensors.iter().map(source).collect::<Result<_>>()?;
    let is_derived = |name: &&String| name.ends_with("rotary_emb.inv_freq") || *name == "lm_head.weight";
    match stored.keys().filter(|name| !is_derived(name)).min() {
        Some(extra) => Err(unsupported!("the tensor {extra:?} is not supported in a Llama model")),
        None => Ok(sources),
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
