//! Everything about a model but its values: enough to size it, check it or write it.

use std::collections::HashSet;

use crate::error::{Result, invalid, unsupported};
use crate::gguf::Gguf;
use crate::tensor::Part;
use crate::{Bytes, Config, DType, Family, TensorSpec, inventory, rope};

#[derive(Debug, Clone, PartialEq)]
pub struct Blueprint {
    pub name: String,
    pub config: Config,
    /// As in a file: the embedding, each layer's tensors in turn, then the output's.
    pub tensors: Vec<TensorSpec>,
}

impl Blueprint {
    /// A model with matrices of `dtype`, or F16 where rows do not fill its blocks, and F32 norms.
    pub fn uniform(name: &str, config: Config, dtype: DType) -> Self {
        let tensors = inventory::tensors(&config).into_iter().map(|spec| spec.stored_as(dtype)).collect();
        Self { name: name.replace(char::is_control, " "), tensors, config }
    }

    /// Describes a file, and refuses one that holds anything the forward pass would not use.
    pub(crate) fn from_gguf(file: &Gguf, fallback_name: &str) -> Result<Self> {
        let Gguf { metadata, tensors } = file;
        let architecture = metadata
            .text("general.architecture")?
            .ok_or_else(|| invalid!("the key general.architecture is missing"))?;
        let config = Config::of_file(file, Family::named(architecture)?)?;
        let name = metadata.text("general.name")?.filter(|name| !name.is_empty()).unwrap_or(fallback_name);

        let mut blueprint = Self::uniform(name, config, DType::Q8_0);
        for spec in &mut blueprint.tensors {
            let (name, rows, cols) = (spec.name(), spec.all_rows(), spec.cols);
            let found = tensors.get(&name).ok_or_else(|| invalid!("the tensor {name:?} is missing"))?;
            if (found.rows, found.cols) != (rows, cols) {
                return Err(invalid!(
                    "{name:?} is {} × {}, but the hyperparameters make it {rows} × {cols}",
                    found.rows,
                    found.cols
                ));
            }
            spec.dtype = found.dtype;
        }
        let has_prediction_layers =
            metadata.count(&format!("{architecture}.nextn_predict_layers"))? > Some(0);
        let used: HashSet<String> = blueprint.tensors.iter().map(TensorSpec::name).collect();
        match tensors
            .iter()
            .map(|(name, _)| name)
            .filter(|name| !used.contains(*name) && !blueprint.can_skip(name, has_prediction_layers))
            .min()
        {
            Some(extra) => Err(unsupported!(
                "the tensor {extra:?} is not supported in the architecture {architecture:?}"
            )),
            None => Ok(blueprint),
        }
    }

    /// Whether a file may have this tensor, although it is none of the blueprint's.
    fn can_skip(&self, name: &str, has_prediction_layers: bool) -> bool {
        let in_layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
        let Some((Ok(index), name)) = in_layer.map(|(index, name)| (index.parse::<usize>(), name)) else {
            let is_for_other_media = ["v.", "a.", "mm."].iter().any(|start| name.starts_with(start));
            return is_for_other_media || rope::DIVISORS.contains(&name);
        };
        // Layers past the last are for multi-token prediction.
        self.config.layers.get(index).map_or(has_prediction_layers, |layer| {
            let is_for_kv = ["attn_k.weight", "attn_v.weight", "attn_k_norm.weight"].contains(&name);
            is_for_kv && layer.attention().is_some_and(|attention| !attention.stores_kv())
        })
    }

    /// The tensors as the forward pass uses them.
    pub fn parts(&self) -> impl Iterator<Item = Part> {
        self.tensors.iter().flat_map(|spec| spec.parts(&self.config))
    }

    /// The size of the weights in a GGUF file.
    pub fn weight_bytes(&self) -> Bytes {
        Bytes(self.tensors.iter().map(|tensor| tensor.bytes().0).sum())
    }
}
