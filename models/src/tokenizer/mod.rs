//! The tokenizer that a GGUF file describes: SentencePiece, byte-level BPE, WordPiece or Unigram.
//!
//! It keeps no cache, so its memory is the same after any amount of text.

mod bpe;
mod merge;
pub(crate) mod patterns;
mod roles;
mod sink;
mod split;
mod spm;
mod unigram;
mod vocab;
mod word_piece;

use std::path::Path;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
pub use roles::Infill;
use serde::{Deserialize, Serialize};
pub use sink::Progress;
use sink::Sink;
pub(crate) use vocab::Kind;
use vocab::{Strings, Vocab};

use crate::Bytes;
use crate::error::{Error, Result, invalid, unsupported};
use crate::gguf::{Gguf, Metadata};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TokenId(pub u32);

impl TokenId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What to make of text that spells a control token, such as `<|im_end|>`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Specials {
    Parse,
    AsText,
}

/// Put inside a control token's spelling to keep it text. Unicode reserves it for such internal uses.
const GUARD: char = '\u{FDD0}';

enum Algorithm {
    Spm(spm::Spm),
    Bpe(bpe::Bpe),
    WordPiece(word_piece::WordPiece),
    Unigram(unigram::Unigram),
}

/// Finds the tokens that are cut out of the text before the algorithm sees it.
struct Matcher {
    automaton: AhoCorasick,
    tokens: Vec<TokenId>,
}

impl Matcher {
    fn new(vocab: &Vocab, kinds: &[Kind]) -> Result<Self> {
        let wanted = |token: &TokenId| kinds.contains(&vocab.kind(*token)) && !vocab.text(*token).is_empty();
        let tokens: Vec<TokenId> = vocab.ids().filter(wanted).collect();
        let automaton = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(tokens.iter().map(|token| vocab.text(*token)))
            .map_err(|cause| invalid!("cannot index the special tokens: {cause}"))?;
        Ok(Self { automaton, tokens })
    }
}

pub struct Tokenizer {
    vocab: Vocab,
    algorithm: Algorithm,
    /// The bytes that each token stands for; none for control tokens.
    pieces: Strings,
    all_specials: Matcher,
    user_specials: Matcher,
    bos: Option<TokenId>,
    eos: Option<TokenId>,
    unknown: Option<TokenId>,
    padding: Option<TokenId>,
    add_bos: bool,
    add_eos: bool,
    /// Phi-3's special tokens take the white space that follows them.
    trims_after_specials: bool,
    ends: Vec<TokenId>,
    infill: Option<Infill>,
}

impl Tokenizer {
    /// Reads only the tokenizer of a file, which may have any architecture and no tensors.
    pub fn open(path: &Path) -> Result<Self> {
        Self::from_metadata(&Gguf::open(path)?.metadata).map_err(Error::in_file(path))
    }

    pub fn from_metadata(metadata: &Metadata) -> Result<Self> {
        let vocab = Vocab::from_metadata(metadata)?;
        let (algorithm, default_ends, default_add_bos) = match metadata.text("tokenizer.ggml.model")? {
            Some("llama") => {
                (Algorithm::Spm(spm::Spm::new(metadata, &vocab, None)?), [Some(1), Some(2)], true)
            }
            Some("gemma4") => {
                let rules = merge::MergeRules::new(metadata, &vocab)?;
                (Algorithm::Spm(spm::Spm::new(metadata, &vocab, Some(rules))?), [None, None], true)
            }
            Some("bert") => {
                let ends = [b"[CLS]", b"[SEP]"].map(|name| vocab.find(name).map(TokenId::index));
                (Algorithm::WordPiece(word_piece::WordPiece::new(metadata, &vocab)?), ends, true)
            }
            Some("t5") => (Algorithm::Unigram(unigram::Unigram::new(metadata, &vocab)?), [None, None], true),
            Some("gpt2") => {
                let bpe = bpe::Bpe::new(metadata, &vocab)?;
                let add_bos = bpe.wants_bos();
                (Algorithm::Bpe(bpe), [None, None], add_bos)
            }
            other => {
                return Err(unsupported!("the tokenizer {:?} is not supported", other.unwrap_or_default()));
            }
        };
        let named = |name: &str, default: Option<usize>| {
            let key = format!("tokenizer.ggml.{name}_token_id");
            match metadata.count(&key)?.or(default) {
                Some(id) if id >= vocab.len() => {
                    Err(invalid!("{key} is {id}, beyond the {} tokens", vocab.len()))
                }
                id => Ok(id.map(|id| TokenId(id as u32))),
            }
        };
        let (bos, eos) = (named("bos", default_ends[0])?, named("eos", default_ends[1])?);
        // BERT's texts go between its own two tokens, whatever else a file names.
        let model = metadata.text("tokenizer.ggml.model")?;
        let is_word_piece = model == Some("bert");
        let own = |index: usize| default_ends[index].filter(|_| is_word_piece).map(|id| TokenId(id as u32));
        let (bos, eos) = (own(0).or(bos), own(1).or(eos));
        let find = |text: &str| vocab.find(text.as_bytes());
        let with_role = |(names, spellings): roles::Role| {
            let declared = names.iter().find_map(|name| named(name, None).unwrap_or(None));
            declared.or_else(|| spellings.iter().find_map(|text| find(text)))
        };
        let [repository, file, padding] = [roles::REPOSITORY, roles::FILE, roles::PADDING].map(with_role);
        let spelled = roles::end_spellings(|text| find(text).is_some()).into_iter().map(find);
        let declared = [eos, named("eot", None)?, named("eom", None)?];
        let ends = declared.into_iter().chain(spelled).chain([repository, file, padding]).flatten().collect();
        let infill = match [roles::PREFIX, roles::SUFFIX, roles::MIDDLE].map(with_role) {
            [Some(prefix), Some(suffix), Some(middle)] => {
                Some(Infill { prefix, suffix, middle, repository, file })
            }
            _ => None,
        };

        let pieces = Strings::from_iter(vocab.ids().map(|token| match (vocab.kind(token), &algorithm) {
            (Kind::Control | Kind::Unknown | Kind::Unused, _) => Vec::new(),
            (Kind::UserDefined, _) => vocab.text(token).to_vec(),
            (kind, Algorithm::Spm(_)) => spm::piece(vocab.text(token), kind),
            (kind, Algorithm::WordPiece(_) | Algorithm::Unigram(_)) => spm::piece(vocab.text(token), kind),
            (_, Algorithm::Bpe(_)) => bpe::piece(vocab.text(token)),
        }));
        Ok(Self {
            all_specials: Matcher::new(&vocab, &[Kind::Control, Kind::Unknown, Kind::UserDefined])?,
            user_specials: Matcher::new(&vocab, &[Kind::UserDefined])?,
            // Some early files of Gemma 4 say that it wants none.
            add_bos: is_word_piece
                || model == Some("gemma4")
                || metadata.flag("tokenizer.ggml.add_bos_token")?.unwrap_or(default_add_bos),
            add_eos: is_word_piece
                || metadata.flag("tokenizer.ggml.add_eos_token")?.unwrap_or(model == Some("t5")),
            trims_after_specials: matches!(algorithm, Algorithm::Spm(_))
                && metadata.text("general.architecture")? == Some("phi3"),
            // Some files give -1 for a token that they do not have.
            unknown: named("unknown", None)
                .unwrap_or(None)
                .or(vocab.ids().find(|id| vocab.kind(*id) == Kind::Unknown)),
            padding: named("padding", None).unwrap_or(None),
            vocab,
            algorithm,
            pieces,
            bos,
            eos,
            ends,
            infill,
        })
    }

    /// Encodes `text`. If it is `framed`, it gets the BOS and EOS tokens that the model wants around a text.
    pub fn encode(&self, text: &str, framed: bool, specials: Specials) -> Vec<TokenId> {
        self.encode_while(text, framed, specials, &mut |_| true).expect("it was not stopped")
    }

    /// As [`Self::encode`], but gives up as soon as `go_on` says no.
    pub fn encode_while(
        &self,
        text: &str,
        framed: bool,
        specials: Specials,
        go_on: &mut dyn FnMut(Progress) -> bool,
    ) -> Option<Vec<TokenId>> {
        let mut tokens =
            self.encode_with(text, specials, go_on, |text, out| self.encode_fragment(text, out))?;
        if framed {
            self.start_with_bos(&mut tokens);
            tokens.extend(self.eos.filter(|_| self.add_eos));
        }
        Some(tokens)
    }

    /// What a cross-encoder wants before, between and after two texts. BERT has one separator between them, and RoBERTa two.
    pub fn pair_frame(&self) -> [Vec<TokenId>; 3] {
        let between = if matches!(self.algorithm, Algorithm::WordPiece(_)) { 1 } else { 2 };
        [Vec::from_iter(self.bos), Vec::from_iter(self.eos).repeat(between), Vec::from_iter(self.eos)]
    }

    /// Marks the control tokens that `text` spells, so that [`Self::encode_guarded`] leaves them as text.
    pub(crate) fn guard(&self, text: &str) -> String {
        let mut guarded = String::with_capacity(text.len());
        let mut copied = 0;
        // Each search starts inside the last match, since a spelling may overlap another.
        while let Some(found) = self.all_specials.automaton.find(&text[copied..]) {
            let cut = text.ceil_char_boundary(copied + found.start() + 1);
            guarded.push_str(&text[copied..cut]);
            if self.vocab.kind(self.all_specials.tokens[found.pattern()]) != Kind::UserDefined {
                guarded.push(GUARD);
            }
            copied = cut;
        }
        guarded + &text[copied..]
    }

    pub(crate) fn unguard(text: &str) -> String {
        text.replace(GUARD, "")
    }

    pub(crate) fn encode_guarded(
        &self,
        text: &str,
        go_on: &mut dyn FnMut(Progress) -> bool,
    ) -> Option<Vec<TokenId>> {
        let mut tokens = self.encode_with(text, Specials::Parse, go_on, |fragment, out| {
            self.encode_fragment(&Self::unguard(fragment), out);
        })?;
        self.start_with_bos(&mut tokens);
        Some(tokens)
    }

    fn encode_with(
        &self,
        text: &str,
        specials: Specials,
        go_on: &mut dyn FnMut(Progress) -> bool,
        fragment: impl Fn(&str, &mut Sink),
    ) -> Option<Vec<TokenId>> {
        let matcher = if specials == Specials::Parse { &self.all_specials } else { &self.user_specials };
        let (mut out, mut done) = (Sink::new(go_on), 0);
        for found in matcher.automaton.find_iter(text) {
            let token = matcher.tokens[found.pattern()];
            fragment(&text[done.min(found.start())..found.start()], &mut out);
            out.admits(1).then(|| out.tokens.push(token))?;
            let trims = self.trims_after_specials
                && ![self.bos, self.unknown].contains(&Some(token))
                && self.vocab.text(token) != b"<|endoftext|>";
            done =
                if trims { text.len() - text[found.end()..].trim_ascii_start().len() } else { found.end() };
        }
        fragment(&text[done..], &mut out);
        (!out.is_stopped).then_some(out.tokens)
    }

    fn start_with_bos(&self, tokens: &mut Vec<TokenId>) {
        if let Some(start) = self.bos.filter(|start| self.add_bos && tokens.first() != Some(start)) {
            tokens.insert(0, start);
        }
    }

    fn encode_fragment(&self, text: &str, out: &mut Sink) {
        match &self.algorithm {
            _ if text.is_empty() => {}
            Algorithm::Spm(spm) => spm.encode(&self.vocab, text, out),
            Algorithm::Bpe(bpe) => bpe.encode(&self.vocab, text, out),
            Algorithm::WordPiece(word_piece) => word_piece.encode(&self.vocab, text, out),
            Algorithm::Unigram(unigram) => unigram.encode(&self.vocab, text, out),
        }
    }

    /// The text of `tokens`, with control tokens spelled out. Panics on a token outside the vocabulary.
    pub fn decode(&self, tokens: &[TokenId]) -> String {
        String::from_utf8_lossy(&self.decode_each(tokens).flatten().copied().collect::<Vec<u8>>())
            .into_owned()
    }

    /// What each token adds to [`Self::decode`]. The space that SentencePiece puts before a text is left out.
    pub fn decode_each(&self, tokens: &[TokenId]) -> impl Iterator<Item = &[u8]> {
        let prefixed = match &self.algorithm {
            Algorithm::Spm(spm) => spm.space_prefix,
            Algorithm::Bpe(_) => false,
            Algorithm::WordPiece(_) | Algorithm::Unigram(_) => true,
        };
        let mut after_special = true;
        tokens.iter().map(move |&token| {
            let (special, spelling) = (self.is_special(token), self.spelling(token));
            let starts_text = std::mem::replace(&mut after_special, special) && !special;
            spelling.strip_prefix(b" ").filter(|_| prefixed && starts_text).unwrap_or(spelling)
        })
    }

    /// A token's piece, or for markup its name.
    pub fn spelling(&self, token: TokenId) -> &[u8] {
        if self.is_special(token) { self.vocab.text(token) } else { self.piece(token) }
    }

    /// The bytes that a generated token adds to the text. They may end inside a character.
    pub fn piece(&self, token: TokenId) -> &[u8] {
        self.pieces.get(token.index())
    }

    /// The most bytes of text that one token stands for.
    pub fn longest_piece(&self) -> usize {
        self.vocab.ids().map(|token| self.spelling(token).len()).max().unwrap_or(0)
    }

    /// The control tokens that `text` spells.
    pub fn controls_in(&self, text: &str) -> impl Iterator<Item = TokenId> {
        let specials = self
            .all_specials
            .automaton
            .find_iter(text)
            .map(|found| self.all_specials.tokens[found.pattern()]);
        specials.filter(|token| self.vocab.kind(*token) == Kind::Control)
    }

    /// `None` if the model was not trained to fill in the middle.
    pub fn infill(&self) -> Option<Infill> {
        self.infill
    }

    /// Whether the token is markup rather than text.
    pub fn is_special(&self, token: TokenId) -> bool {
        !matches!(self.vocab.kind(token), Kind::Normal | Kind::Byte)
    }

    /// The tokens that end generation.
    pub fn ends(&self) -> &[TokenId] {
        &self.ends
    }

    /// The tokens that a chat template may name, by transformers' names for them.
    pub(crate) fn named_tokens(&self) -> [(&'static str, Option<TokenId>); 4] {
        [
            ("bos_token", self.bos),
            ("eos_token", self.eos),
            ("unk_token", self.unknown),
            ("pad_token", self.padding),
        ]
    }

    /// Whether the model wants its BOS token at the start of a text.
    pub fn adds_bos(&self) -> bool {
        self.add_bos
    }

    pub fn bos(&self) -> Option<TokenId> {
        self.bos
    }

    #[expect(clippy::len_without_is_empty, reason = "a vocabulary is never empty")]
    pub fn len(&self) -> usize {
        self.vocab.len()
    }

    /// The heap that the tokenizer holds.
    pub fn heap_bytes(&self) -> Bytes {
        let algorithm = match &self.algorithm {
            Algorithm::Spm(spm) => spm.heap_bytes(),
            Algorithm::Bpe(bpe) => bpe.heap_bytes(),
            Algorithm::WordPiece(_) => 0,
            Algorithm::Unigram(unigram) => unigram.heap_bytes(),
        };
        let matchers =
            self.all_specials.automaton.memory_usage() + self.user_specials.automaton.memory_usage();
        Bytes((self.vocab.heap_bytes() + self.pieces.heap_bytes() + algorithm + matchers) as u64)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::gguf::Value;

    fn tokenizer(words: &[&str], add_eos: bool) -> Tokenizer {
        let mut metadata = Metadata::from(HashMap::new());
        let tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b"].iter().chain(words);
        metadata.set_text("tokenizer.ggml.model", "llama");
        metadata.set_list("tokenizer.ggml.tokens", tokens.map(|text| Value::String((*text).into())));
        metadata.set("tokenizer.ggml.add_eos_token", Value::Bool(add_eos));
        Tokenizer::from_metadata(&metadata).unwrap()
    }

    #[test]
    fn a_file_can_ask_for_an_eos_token_after_a_text_but_not_after_a_chat() {
        let tokenizer = tokenizer(&[], true);
        assert_eq!(tokenizer.encode("a", true, Specials::Parse), [1, 3, 4, 2].map(TokenId));
        assert_eq!(tokenizer.encode("a", false, Specials::Parse), [3, 4].map(TokenId));
        assert_eq!(tokenizer.encode_guarded("a", &mut |_| true).unwrap(), [1, 3, 4].map(TokenId));
    }

    #[test]
    fn an_answer_ends_at_the_tokens_that_end_one_in_that_vocabulary() {
        let ends = |words: &[&str]| {
            let tokenizer = tokenizer(words, false);
            Vec::from_iter((6..tokenizer.len() as u32).map(|id| tokenizer.ends().contains(&TokenId(id))))
        };
        assert_eq!(
            ends(&["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<|fim_middle|>"]),
            [true, true, true, false]
        );
        assert_eq!(ends(&["<|end|>"]), [true]);
        assert_eq!(ends(&["<|end|>", "<|return|>", "<|call|>"]), [false, true, true]);
        // The last token of a spelling is the one that counts.
        assert_eq!(ends(&["<eos>", "</s>"]), [true, false]);
        assert_eq!(tokenizer(&["<eos>", "</s>"], false).piece(TokenId(7)), b"</s>");
    }

    #[test]
    fn a_token_with_a_space_inside_is_found_across_words() {
        let tokens = tokenizer(&["a▁", "a▁b"], false).encode("a b b", false, Specials::Parse);
        assert_eq!(tokens, [3, 7, 3, 5].map(TokenId));
    }
}
