use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Error, Result, invalid};
use crate::gguf::{self, Gguf, Metadata, Tensors};
use crate::rope::Divisors;
use crate::{Blueprint, ChatTemplate, Config, Part, Role, Rotation, Tokenizer};

/// A checked model whose weights are still in their mapped file.
pub struct Model {
    blueprint: Blueprint,
    tokenizer: Arc<Tokenizer>,
    chat_template: Option<ChatTemplate>,
    pooling: Option<&'static str>,
    rerank_template: Option<String>,
    sampling: SamplingAdvice,
    divisors: Divisors,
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
            rerank_template: file.metadata.text("tokenizer.chat_template.rerank")?.map(String::from),
            sampling: SamplingAdvice::read(&file.metadata)?,
            divisors: Divisors::read(&blueprint.config, &file.tensors)?,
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

    /// It fails, with the reason, if the model cannot rank documents.
    pub fn reranker(&self) -> Result<crate::Reranker> {
        crate::Reranker::new(self.config(), self.rerank_template.as_deref())
    }

    pub fn sampling(&self) -> &SamplingAdvice {
        &self.sampling
    }

    /// The SHA-256 of its files, end to end, in hexadecimal.
    pub fn sha256(&self) -> String {
        self.tensors.sha256()
    }

    /// The rotations of an engine whose sequences have up to `longest` tokens.
    pub fn rotations(&self, longest: usize) -> Vec<Rotation> {
        self.divisors.rotations(self.config(), longest)
    }

    /// Lends the rows of one of the blueprint's parts, then drops them from the resident set, so that
    /// a caller who copies every tensor never holds the weights twice.
    /// It fails if they turn out to be corrupt.
    pub fn with_tensor(&self, part: &Part, read: impl FnOnce(TensorRows)) -> Result<()> {
        let info = self.tensors.get(&part.whole.name()).expect("a tensor of this model's blueprint");
        let is_corrupt = AtomicBool::new(false);
        read(TensorRows {
            part,
            config: self.config(),
            data: self.tensors.data(info),
            is_corrupt: &is_corrupt,
        });
        self.tensors.release(info);
        if is_corrupt.into_inner() { Err(gguf::not_finite(&part.whole.name())) } else { Ok(()) }
    }
}

/// What a file's `general.sampling` keys recommend.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SamplingAdvice {
    pub temperature: Option<f32>,
    pub top_k: Option<i64>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    /// -1 is all tokens.
    pub repeat_last_n: Option<i64>,
    /// The keys that turn on a sampler which the engine lacks.
    pub unsupported: Vec<String>,
}

impl SamplingAdvice {
    fn read(metadata: &Metadata) -> Result<Self> {
        let key = |name: &str| format!("general.sampling.{name}");
        let number = |name: &str| metadata.number(&key(name));
        let is_on = |name: &&str| number(name).is_ok_and(|value| value.is_some_and(|value| value > 0.0));
        Ok(Self {
            temperature: number("temp")?,
            top_k: number("top_k")?.map(|count| count as i64),
            top_p: number("top_p")?,
            min_p: number("min_p")?,
            repeat_penalty: number("penalty_repeat")?,
            repeat_last_n: number("penalty_last_n")?.map(|count| count as i64),
            unsupported: ["mirostat", "xtc_probability"].into_iter().filter(is_on).map(key).collect(),
        })
    }
}

/// A tensor in its file. Whatever the file's layout, the elements that rotate together come out as neighbours.
pub struct TensorRows<'a> {
    part: &'a Part,
    config: &'a Config,
    data: &'a [u8],
    is_corrupt: &'a AtomicBool,
}

impl<'a> TensorRows<'a> {
    /// Bytes are checked as they are handed out: on the thread that will read them, and so in its cache.
    fn checked(&self, bytes: &'a [u8]) -> &'a [u8] {
        if !gguf::are_finite(self.part.whole.dtype, bytes) {
            self.is_corrupt.store(true, Ordering::Relaxed);
        }
        bytes
    }

    fn place(&self, output: usize) -> usize {
        self.part.spec.place_in(self.config.family.rope_layout, self.config, output)
    }

    /// Encoded, as the file has it.
    pub fn row(&self, expert: usize, row: usize) -> &'a [u8] {
        let whole = &self.part.whole;
        let width = gguf::row_bytes(whole.dtype, whole.cols);
        self.checked(
            &self.data[(expert * whole.rows + self.part.row_in_whole(self.place(row))) * width..][..width],
        )
    }

    /// The [vectors](crate::TensorSpec::vectors) of a norm, a bias or the like, end to end.
    pub fn vector(&self) -> Vec<f32> {
        let values = gguf::dequantize(self.part.whole.dtype, self.checked(self.data));
        // A file has the taps of each channel together.
        if self.part.spec.role == Role::Convolution {
            let (taps, channels) = self.part.spec.vectors();
            return (0..values.len())
                .map(|index| values[index % channels * taps + index / channels])
                .collect();
        }
        (0..values.len()).map(|output| values[self.place(output)]).collect()
    }
}

/// llama.cpp's names, by `pooling_type` from 1 up.
pub(crate) const POOLINGS: [&str; 4] = ["mean", "cls", "last", "rank"];

fn pooling(metadata: &Metadata) -> Result<Option<&'static str>> {
    let architecture = metadata.text("general.architecture")?.unwrap_or_default();
    let number = metadata.count(&format!("{architecture}.pooling_type"))?;
    // 0 is "none", as for any model that was not made for embeddings.
    let index = number.and_then(|number| number.checked_sub(1));
    Ok(index.map(|index| POOLINGS.get(index).copied().unwrap_or("unknown")))
}
