//! Converts a transformers checkpoint (config.json, tokenizer.json, safetensors) to a q8_0 GGUF file.

mod config;
mod sources;
mod tokenizer;

use std::collections::HashMap;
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
use crate::{Blueprint, DType, Outline, Role, RopeLayout, TensorSpec, files};

/// `LLAMA_FTYPE_MOSTLY_Q8_0`.
const FILE_TYPE: usize = 7;

/// What the checkpoint in `folder` would convert to. Only its config.json is read.
pub(crate) fn blueprint(folder: &Path, name: &str) -> Result<Blueprint> {
    Ok(Blueprint::uniform(name, CheckpointConfig::read(folder)?.runnable()?, DType::Q8_0))
}

pub(crate) fn outline(folder: &Path, name: &str) -> Result<Outline> {
    let config = CheckpointConfig::read(folder)?;
    let obstacle = match config.runnable() {
        Ok(runnable) => {
            let has_tokenizer = folder.join("tokenizer.json").is_file();
            let obstacle = has_tokenizer
                .then(|| tokenizer::add(&mut Metadata::default(), folder, &config, runnable.vocab).err())
                .flatten();
            return Ok(Outline::of(
                Blueprint::uniform(name, runnable, DType::Q8_0),
                obstacle.map(Error::into_cause),
            ));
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
    /// For each of the blueprint's tensors.
    sources: Vec<Vec<Source>>,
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
        let sources = sources::find(&blueprint, &stored).map_err(Error::in_file(folder))?;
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
        for source in self.sources.iter().flatten() {
            let checked = gguf::check_finite(&source.name, source.dtype, self.bytes(source));
            checked.map_err(Error::in_file(&self.folder)).map_err(io::Error::other)?;
        }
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
            Some(spec) => gguf::quantize(
                spec.dtype,
                &self.row(spec, &self.sources[tensor][row / spec.rows], row % spec.rows),
            ),
            None => gguf::quantize(DType::F32, &divisors[tensor - tensors.len()].1),
        })
    }

    fn row(&self, spec: &TensorSpec, source: &Source, row: usize) -> Vec<f32> {
        let (config, width) = (&self.blueprint.config, gguf::row_bytes(source.dtype, spec.cols));
        let place = |output| match config.family.rope_layout {
            RopeLayout::Neighbours => spec.role.place_in(RopeLayout::Halves, config, output),
            RopeLayout::Halves => output,
        };
        let values = gguf::dequantize(source.dtype, &self.bytes(source)[place(row) * width..][..width]);
        // Gemma's checkpoints keep how far a norm's weights are from 1.
        match spec.role.is_vector() {
            true if config.family.has_post_norms && spec.role.is_norm() => {
                values.iter().map(|value| value + 1.0).collect()
            }
            true => (0..spec.cols).map(|output| values[place(output)]).collect(),
            false => values,
        }
    }

    fn bytes(&self, source: &Source) -> &[u8] {
        &self.shards[source.shard][source.bytes.clone()]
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
