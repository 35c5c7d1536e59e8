use std::path::Path;
use std::sync::Arc;

use crate::blueprint::ROPE_FACTORS;
use crate::error::{Error, Result, invalid};
use crate::gguf::{self, Gguf, Metadata, Tensors};
use crate::{Blueprint, ChatTemplate, Config, TensorSpec, Tokenizer};

/// A checked Llama model whose weights are still in their mapped file.
pub struct Model {
    blueprint: Blueprint,
    tokenizer: Arc<Tokenizer>,
    chat_template: Option<ChatTemplate>,
    pooling: Option<&'static str>,
    rope_frequencies: Vec<f64>,
    tensors: Tensors,
}

impl Model {
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        Self::from_gguf(Gguf::open(path)?, &name).map_err(Error::in_file(path))
    }

    fn from_gguf(file: Gguf, fallback_name: &str) -> Result<Self> {
        let blueprint = Blueprint::from_gguf(&file, fallback_name)?;
        let tokenizer = Tokenizer::from_metadata(&file.metadata)?;
        if tokenizer.len() != blueprint.config.vocab {
            let (tokens, rows) = (tokenizer.len(), blueprint.config.vocab);
            return Err(invalid!("the tokenizer has {tokens} tokens, but the embedding has {rows} rows"));
        }
        Ok(Self {
            chat_template: file.metadata.text("tokenizer.chat_template")?.map(ChatTemplate::new),
            pooling: pooling(&file.metadata)?,
            rope_frequencies: rope_frequencies(&blueprint.config, &file.tensors)?,
            tokenizer: Arc::new(tokenizer),
            tensors: file.tensors,
            blueprint,
        })
    }

    pub fn blueprint(&self) -> &Blueprint {
        &self.blueprint
    }

    pub fn config(&self) -> &Config {
        &self.blueprint.config
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    pub fn chat_template(&self) -> Option<&ChatTemplate> {
        self.chat_template.as_ref()
    }

    /// How the file says that an embedding is pooled, by llama.cpp's name for it.
    pub fn pooling(&self) -> Option<&'static str> {
        self.pooling
    }

    /// Radians per position for each rotated pair of a head, with all scaling applied.
    pub fn rope_frequencies(&self) -> &[f64] {
        &self.rope_frequencies
    }

    /// Lends the rows of one of the blueprint's tensors, then drops them from the resident set, so that
    /// a caller who copies every tensor never holds the weights twice.
    /// It fails if they turn out to be corrupt.
    pub fn with_tensor(&self, spec: &TensorSpec, read: impl FnOnce(&[u8])) -> Result<()> {
        let info = self.tensors.get(&spec.name()).expect("a tensor of this model's blueprint");
        read(self.tensors.data(info));
        // Afterwards, since the reader may fault the pages in on many threads.
        let checked = gguf::check_finite(&spec.name(), spec.dtype, self.tensors.data(info));
        self.tensors.release(info);
        checked
    }
}

fn pooling(metadata: &Metadata) -> Result<Option<&'static str>> {
    let architecture = metadata.text("general.architecture")?.unwrap_or_default();
    let number = metadata.count(&format!("{architecture}.pooling_type"))?;
    // 0 is "none", as for any model that was not made for embeddings.
    let index = number.and_then(|number| number.checked_sub(1));
    Ok(index.map(|index| ["mean", "cls", "last", "rank"].get(index).copied().unwrap_or("unknown")))
}

fn rope_frequencies(config: &Config, tensors: &Tensors) -> Result<Vec<f64>> {
    let pairs = config.rope_dims / 2;
    let factors = match tensors.get(ROPE_FACTORS) {
        Some(info) if (info.rows, info.cols) == (1, pairs) => {
            gguf::dequantize(info.dtype, tensors.data(info))
        }
        Some(_) => return Err(invalid!("{ROPE_FACTORS} must hold {pairs} values")),
        None => vec![1.0; pairs],
    };
    if !factors.iter().all(|factor| factor.is_finite() && *factor > 0.0) {
        return Err(invalid!("{ROPE_FACTORS} must hold positive numbers"));
    }
    let frequency = |(pair, factor): (usize, f32)| {
        f64::from(config.rope_base).powf(-(pair as f64) / pairs as f64)
            / f64::from(factor * config.rope_scale)
    };
    Ok(factors.into_iter().enumerate().map(frequency).collect())
}
