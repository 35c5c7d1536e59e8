//! Where each tensor of a file is in a checkpoint.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use safetensors::Dtype;

use super::names::{Outputs, candidates};
use crate::error::{Result, invalid, unsupported};
use crate::{Blueprint, Config, DType, Role, TensorSpec};

/// What may come before the names of the text model's tensors.
const PREFIXES: [&str; 6] =
    ["model.", "language_model.model.", "model.language_model.", "bert.", "roberta.", ""];
/// Parts of the names of tensors that text does not go through: those for pictures, sound, multi-token prediction and
/// other training tasks, and constants.
const UNUSED: [&str; 15] = [
    "rotary_emb.inv_freq",
    "position_ids",
    "token_type_ids",
    "lm_head.",
    "cls.predictions.",
    "cls.seq_relationship.",
    "pooler.",
    "mtp.",
    "vision_tower.",
    "vision_model.",
    "visual.",
    "embed_vision.",
    "multi_modal_projector.",
    "audio_tower.",
    "embed_audio.",
];

pub(super) struct Stored {
    pub shard: usize,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Range<usize>,
}

/// One matrix or vector, as a view of a tensor of the checkpoint.
pub(super) struct Source {
    pub name: String,
    pub dtype: DType,
    /// The index of its first element in that tensor, and the steps to the next row and to the next column.
    pub first: usize,
    pub row_step: usize,
    pub col_step: usize,
}

struct Finder<'a> {
    config: &'a Config,
    stored: &'a HashMap<String, Stored>,
    prefix: &'static str,
    position_offset: usize,
}

/// For each of the blueprint's tensors, the source of each of its experts. The position embedding is stored with
/// `position_offset` rows before its first.
pub(super) fn find(
    Blueprint { config, tensors, .. }: &Blueprint,
    stored: &HashMap<String, Stored>,
    position_offset: usize,
) -> Result<Vec<Vec<Source>>> {
    let has_embedding = |prefix: &&str| {
        candidates(&tensors[0], config)
            .iter()
            .any(|(name, _)| stored.contains_key(&format!("{prefix}{name}.weight")))
    };
    let prefix = PREFIXES.into_iter().find(has_embedding).unwrap_or(PREFIXES[0]);
    let finder = Finder { config, stored, prefix, position_offset };
    let of_tensor = |spec: &TensorSpec| {
        (0..spec.experts.unwrap_or(1)).map(|expert| finder.source(spec, expert)).collect()
    };
    let sources: Vec<Vec<Source>> = tensors.iter().map(of_tensor).collect::<Result<_>>()?;
    let used = BTreeSet::from_iter(sources.iter().flatten().map(|source| source.name.as_str()));
    let is_used = |name: &str| used.contains(name) || used.contains(&*name.replace("_scales", "_blocks"));
    match stored.keys().filter(|name| !is_used(name) && !finder.can_skip(name)).min() {
        Some(extra) => Err(unsupported!(
            "the tensor {extra:?} is not supported in the architecture {:?}",
            config.family.architecture
        )),
        None => Ok(sources),
    }
}

impl Finder<'_> {
    fn can_skip(&self, name: &str) -> bool {
        // Some checkpoints keep these projections in the layers that share the cache of another.
        let is_unused_kv = |(index, layer): (usize, &crate::Layer)| {
            layer.attention().is_some_and(|attention| !attention.stores_kv())
                && ["k_", "v_"].iter().any(|part| name.contains(&format!("layers.{index}.self_attn.{part}")))
        };
        UNUSED.iter().any(|part| name.contains(part))
            || self.config.layers.iter().enumerate().any(is_unused_kv)
    }

    /// The whole names that the module's tensor may have, likeliest first.
    fn names(&self, spec: &TensorSpec, module: &str) -> Vec<String> {
        let prefix = self.prefix;
        let starts = match spec.layer {
            Some(layer) => ["layers", "encoder.layer", "encoder.layers"]
                .map(|list| format!("{prefix}{list}.{layer}."))
                .into(),
            None if spec.role == Role::Output => vec![String::new()],
            None => vec![prefix.into(), String::new()],
        };
        // Old BERT checkpoints call a norm's tensors gamma and beta.
        let ends: &[&str] =
            if spec.is_bias { &[".bias", "_bias", ".beta"] } else { &[".weight", "", ".gamma", "_blocks"] };
        starts.iter().flat_map(|start| ends.iter().map(move |end| format!("{start}{module}{end}"))).collect()
    }

    fn source(&self, spec: &TensorSpec, expert: usize) -> Result<Source> {
        let modules = candidates(spec, self.config);
        let names = |module: &str| self.names(spec, &module.replace('#', &expert.to_string()));
        let found = modules.iter().find_map(|(module, outputs)| {
            let (name, tensor) = names(module).iter().find_map(|name| self.stored.get_key_value(name))?;
            Some((name, tensor, *outputs, spec.experts.filter(|_| !module.contains('#'))))
        });
        let (name, tensor, outputs, experts) =
            found.ok_or_else(|| invalid!("the tensor {:?} is missing", names(modules[0].0)[0]))?;
        if spec.dtype == DType::Mxfp4 && tensor.dtype != Dtype::U8 {
            return Err(invalid!(
                "config.json says that the experts are MXFP4, but {name:?} is {}",
                tensor.dtype
            ));
        }
        let dtype = match tensor.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::U8 if spec.dtype == DType::Mxfp4 => DType::Mxfp4,
            other => {
                return Err(unsupported!(
                    "{name:?} has the type {other}; only F32, F16 and BF16 can be converted"
                ));
            }
        };

        // A bias has its outputs across a row, and a matrix has them down its columns.
        let [mut rows, mut cols] = [spec.rows, spec.cols];
        let output_count = if spec.is_bias { &mut cols } else { &mut rows };
        let (first_output, output_step) = match outputs {
            Outputs::All | Outputs::FirstHalf => (0, 1),
            Outputs::SecondHalf => (*output_count, 1),
            Outputs::Even => (0, 2),
            Outputs::Odd => (1, 2),
        };
        *output_count *= if outputs == Outputs::All { 1 } else { 2 };
        let mut skipped_rows = 0;
        match spec.role {
            Role::PositionEmbedding => {
                (skipped_rows, rows) = (self.position_offset, rows + self.position_offset)
            }
            // The rows of its labels are chosen from those of all tokens.
            Role::Classifier if !self.config.family.is_encoder() => rows = self.config.vocab,
            _ => {}
        }
        // gpt-oss keeps its experts as inputs by outputs, unless they are quantised.
        let is_transposed =
            self.config.family.has_output_biases && experts.is_some() && dtype.block_size() == 1;
        let matrix = match () {
            _ if is_transposed => vec![cols, rows],
            _ if dtype == DType::Mxfp4 => vec![rows, cols / 32, 16],
            _ if spec.role.is_norm() => vec![rows * cols],
            _ => vec![rows, cols],
        };
        let expected = Vec::from_iter(experts.into_iter().chain(matrix));
        let without_ones = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|size| *size != 1));
        if without_ones(&tensor.shape) != without_ones(&expected) {
            return Err(invalid!(
                "{name:?} has the shape {:?}, but config.json makes it {:?}",
                tensor.shape,
                without_ones(&expected)
            ));
        }

        let (mut row_step, mut col_step) = if is_transposed { (1, rows) } else { (cols, 1) };
        let start = experts.map_or(0, |_| expert * rows * cols) + skipped_rows * cols;
        let step = if spec.is_bias { &mut col_step } else { &mut row_step };
        let first = start + first_output * *step;
        *step *= output_step;
        Ok(Source { name: name.clone(), dtype, first, row_step, col_step })
    }
}
