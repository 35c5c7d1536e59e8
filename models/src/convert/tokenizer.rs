//! Turns a checkpoint's tokenizer.json and tokenizer_config.json into GGUF keys.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value as Json;

use super::config::CheckpointConfig;
use super::encoder_tokenizers::{add_unigram, add_word_piece};
use crate::error::{Error, Result, invalid, unsupported};
use crate::gguf::{Metadata, Value};
use crate::tokenizer::Kind;
use crate::tokenizer::patterns::{DIGIT, GPT2, PRE_TOKENIZERS};
use crate::{Config, files};

/// The prompt that the model was trained with, from its model card.
const QWEN3_RERANKER_PROMPT: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query \
    and the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n\
    <Instruct>: Given a web search query, retrieve relevant passages that answer the query\n<Query>: {query}\n\
    <Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";

#[derive(Deserialize)]
struct TokenizerFile {
    model: Algorithm,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Json,
    #[serde(default)]
    pre_tokenizer: Json,
    #[serde(default)]
    post_processor: Json,
}

#[derive(Deserialize)]
struct Algorithm {
    #[serde(rename = "type")]
    kind: Option<String>,
    vocab: Vocabulary,
    #[serde(default)]
    merges: Vec<Merge>,
    /// Set where the tokenizer was made from a SentencePiece model.
    #[serde(default)]
    byte_fallback: bool,
    unk_token: Option<String>,
    unk_id: Option<usize>,
    ignore_merges: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Vocabulary {
    Ids(HashMap<String, usize>),
    /// Unigram's tokens in order, each with its log-probability.
    Scored(Vec<(String, f32)>),
}

impl Vocabulary {
    fn entries(&self) -> Vec<(usize, &String)> {
        match self {
            Self::Ids(ids) => ids.iter().map(|(text, id)| (*id, text)).collect(),
            Self::Scored(tokens) => tokens.iter().map(|(text, _)| text).enumerate().collect(),
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

impl Merge {
    fn line(&self) -> String {
        match self {
            Self::Joined(line) => line.clone(),
            Self::Pair(left, right) => format!("{left} {right}"),
        }
    }
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    special: bool,
}

pub(super) fn add(
    metadata: &mut Metadata,
    folder: &Path,
    config: &CheckpointConfig,
    model: &Config,
) -> Result<()> {
    let path = folder.join("tokenizer.json");
    let file = TokenizerFile::read(&path)?;
    let optional = |name: &str| Some(folder.join(name)).filter(|path| path.is_file());
    let read = |name| optional(name).map_or(Ok(Json::Null), |path| files::read_json(&path));
    let (settings, generation) = (read("tokenizer_config.json")?, read("generation_config.json")?);
    let mut tokens = file.tokens(model.vocab).map_err(Error::in_file(&path))?;
    let algorithm = match (&file.model.vocab, file.model.kind.as_deref()) {
        (Vocabulary::Scored(scored), _) => {
            add_unigram(metadata, scored, &file.normalizer, &file.pre_tokenizer, model.vocab)
        }
        (_, Some("WordPiece") | None) if file.pre_tokenizer["type"] == "BertPreTokenizer" => {
            add_word_piece(metadata, &file.normalizer, &mut tokens)
        }
        (_, Some("WordPiece")) => {
            Err(unsupported!("this pre-tokenizer is not supported: {}", file.pre_tokenizer))
        }
        _ => file.add_bpe(metadata, &tokens, model.family.architecture == "gemma4"),
    };
    algorithm.map_err(Error::in_file(&path))?;

    let spelled = |key: &str| {
        let text = settings[key].as_str().or(settings[key]["content"].as_str())?;
        tokens.iter().position(|token| token.0 == text)
    };
    let listed = [&config.eos_token_id, &generation["eos_token_id"]].into_iter().flat_map(|ids| {
        ids.as_array()
            .map_or(std::slice::from_ref(ids), Vec::as_slice)
            .iter()
            .filter_map(|id| Some(id.as_u64()? as usize))
    });
    let mut seen = HashSet::new();
    let mut ends = spelled("eos_token").into_iter().chain(listed).filter(|id| seen.insert(*id));
    let named = [
        ("bos", spelled("bos_token").or(config.bos_token_id)),
        ("eos", ends.next()),
        ("eot", ends.next()),
        ("eom", ends.next()),
        ("unknown", spelled("unk_token")),
        ("padding", spelled("pad_token")),
    ];
    if ends.next().is_some() {
        return Err(unsupported!(
            "{} has more than the three end tokens that a GGUF file can name",
            folder.display()
        ));
    }
    for (name, id) in named {
        id.inspect(|id| metadata.set_count(&format!("tokenizer.ggml.{name}_token_id"), *id));
    }
    let starts_with_token = |step: &&Json| step["single"][0].get("SpecialToken").is_some();
    let templated = steps(&file.post_processor, "processors").iter().any(starts_with_token);
    let add_bos = settings["add_bos_token"].as_bool().unwrap_or(templated);
    metadata.set("tokenizer.ggml.add_bos_token", Value::Bool(add_bos));

    if model.family.is_encoder() {
        let find = |key: &str, usual: [&str; 2]| {
            spelled(key).or(tokens.iter().position(|token| usual.contains(&&*token.0)))
        };
        let ends = [find("cls_token", ["[CLS]", "<s>"]), find("sep_token", ["[SEP]", "</s>"])];
        let [Some(first), Some(last)] = ends else {
            return Err(invalid!("{} has no tokens to put around a text", path.display()));
        };
        for (name, id) in [("bos", first), ("eos", last), ("seperator", last)] {
            metadata.set_count(&format!("tokenizer.ggml.{name}_token_id"), id);
        }
        for name in ["bos", "eos", "sep"] {
            metadata.set(&format!("tokenizer.ggml.add_{name}_token"), Value::Bool(true));
        }
    } else if model.classifier.is_some() {
        metadata.set_text("tokenizer.chat_template.rerank", QWEN3_RERANKER_PROMPT);
    }
    // Qwen3-Embedding pools at the token that its template puts after a text.
    let last_special =
        |step: &&Json| step["single"].as_array()?.last()?["SpecialToken"]["id"].as_str().map(String::from);
    let appended = steps(&file.post_processor, "processors").iter().find_map(last_special);
    let appended = appended.and_then(|text| tokens.iter().position(|token| token.0 == text));
    if let Some(id) = appended {
        metadata.set_count("tokenizer.ggml.eos_token_id", id);
    }
    if settings["add_eos_token"] == true || appended.is_some() {
        metadata.set("tokenizer.ggml.add_eos_token", Value::Bool(true));
    }

    let separate = optional("chat_template.jinja").map(|path| files::read_text(&path)).transpose()?;
    let for_pictures = read("chat_template.json")?;
    let listed = || {
        settings["chat_template"].as_array()?.iter().find(|t| t["name"] == "default")?["template"].as_str()
    };
    if let Some(template) = separate
        .as_deref()
        .or(settings["chat_template"].as_str())
        .or_else(listed)
        .or(for_pictures["chat_template"].as_str())
    {
        metadata.set_text("tokenizer.chat_template", template);
    }
    metadata.set_list("tokenizer.ggml.token_type", tokens.iter().map(|token| Value::I32(token.1 as i32)));
    metadata.set_list("tokenizer.ggml.tokens", tokens.into_iter().map(|token| Value::String(token.0)));
    Ok(())
}

/// The steps of a pipeline stage, which is null, one step, or a sequence listed under `key`.
fn steps<'a>(stage: &'a Json, key: &str) -> Vec<&'a Json> {
    match stage[key].as_array() {
        Some(sequence) => sequence.iter().collect(),
        None => Vec::from_iter(Some(stage).filter(|stage| !stage.is_null())),
    }
}

impl TokenizerFile {
    fn read(path: &Path) -> Result<Self> {
        let json: Json = files::read_json(path)?;
        let file = match json["model"]["type"].as_str() {
            Some("BPE") | None | Some("WordPiece" | "Unigram") => {
                Self::deserialize(json).map_err(|cause| invalid!("{cause}"))
            }
            Some(other) => Err(unsupported!("the tokenizer {other:?} is not supported")),
        };
        file.map_err(Error::in_file(path))
    }

    /// One token for each of the embedding's `rows`, which are often more than the tokenizer uses.
    fn tokens(&self, rows: usize) -> Result<Vec<(String, Kind)>> {
        let is_byte = |text: &str| self.model.byte_fallback && text.len() == 6 && text.starts_with("<0x");
        let ordinary = (self.model.vocab.entries().into_iter())
            .map(|(id, text)| (id, text, if is_byte(text) { Kind::Byte } else { Kind::Normal }));
        // Gemma 3 lists a token for pictures that its text models have no row for.
        let added = self.added_tokens.iter().filter(|token| token.id < rows || !token.special).map(|token| {
            let kind = match token.special {
                true if self.model.unk_token.as_ref() == Some(&token.content) => Kind::Unknown,
                true if self.model.unk_id == Some(token.id) => Kind::Unknown,
                true => Kind::Control,
                false => Kind::UserDefined,
            };
            (token.id, &token.content, kind)
        });
        let mut tokens: Vec<_> = (0..rows).map(|id| (format!("[PAD{id}]"), Kind::Unused)).collect();
        for (id, text, kind) in ordinary.chain(added) {
            let beyond = || invalid!("{text:?} is token {id}, but config.json has a vocabulary of {rows}");
            *tokens.get_mut(id).ok_or_else(beyond)? = (
                if kind == Kind::UserDefined && self.model.byte_fallback {
                    text.replace('▁', " ")
                } else {
                    text.clone()
                },
                kind,
            );
        }
        Ok(tokens)
    }

    fn add_bpe(&self, metadata: &mut Metadata, tokens: &[(String, Kind)], is_gemma_4: bool) -> Result<()> {
        let merges = self.model.merges.iter().map(Merge::line);
        let normalizers = steps(&self.normalizer, "normalizers");
        let marks_spaces =
            |step: &Json| self.model.byte_fallback && (step["prepend"] == "▁" || step["content"] == "▁");
        // No file can ask for NFC, so text is taken to be in that form already, as nearly all is.
        if let Some(step) = normalizers.iter().find(|step| !marks_spaces(step) && step["type"] != "NFC") {
            return Err(unsupported!("the normalizer {} is not supported", step["type"]));
        }
        if !self.model.byte_fallback {
            metadata.set_text("tokenizer.ggml.model", "gpt2");
            metadata.set_text("tokenizer.ggml.pre", self.splitter()?);
            metadata.set_list("tokenizer.ggml.merges", merges.map(Value::String));
            return Ok(());
        }
        if is_gemma_4 {
            metadata.set_text("tokenizer.ggml.model", "gemma4");
            metadata.set("tokenizer.ggml.add_space_prefix", Value::Bool(false));
            metadata.set_list("tokenizer.ggml.merges", merges.map(Value::String));
            return Ok(());
        }
        // SentencePiece joins the pair whose result scores highest, so a token scores by its first merge.
        let mut ranks = HashMap::new();
        for (rank, line) in merges.enumerate() {
            ranks.entry(line.replacen(' ', "", 1)).or_insert(rank);
        }
        let score = |text: &String| Value::F32(ranks.get(text).map_or(-1e9, |rank| -(*rank as f32)));
        let prefixed = normalizers.iter().any(|step| step["type"] == "Prepend")
            || (self.pre_tokenizer["type"] == "Metaspace" && self.pre_tokenizer["prepend_scheme"] != "never");
        metadata.set_text("tokenizer.ggml.model", "llama");
        metadata.set_list("tokenizer.ggml.scores", tokens.iter().map(|token| score(&token.0)));
        metadata.set("tokenizer.ggml.add_space_prefix", Value::Bool(prefixed));
        Ok(())
    }

    fn splitter(&self) -> Result<&'static str> {
        let patterns = steps(&self.pre_tokenizer, "pretokenizers").into_iter().filter_map(|step| {
            match step["type"].as_str() {
                Some("ByteLevel") if step["add_prefix_space"] != true => {
                    (step["use_regex"] != false).then_some(GPT2)
                }
                Some("Digits") => Some(if step["individual_digits"] == true { DIGIT } else { r"\p{N}+" }),
                _ => Some(step["pattern"]["Regex"].as_str().unwrap_or_default()),
            }
        });
        let patterns = Vec::from_iter(patterns);
        let known = PRE_TOKENIZERS
            .iter()
            .filter(|known| known.patterns == patterns)
            .min_by_key(|known| Some(!known.takes_whole_words) == self.model.ignore_merges);
        known
            .map(|known| known.names[0])
            .ok_or_else(|| unsupported!("this pre-tokenizer is not supported: {}", self.pre_tokenizer))
    }
}
