//! How a reranker is asked about a query and a document, and what its answer means.

use crate::config::Config;
use crate::error::{Result, unsupported};
use crate::tokenizer::{Progress, Specials, TokenId, Tokenizer};

#[derive(Debug, Clone)]
pub struct Reranker {
    /// For a decoder, its prompt: the texts before the query, between it and the document, and after that.
    prompt: Option<[String; 3]>,
}

pub struct Pair {
    pub tokens: Vec<TokenId>,
    /// Where the document begins, for a model that marks it.
    pub second_text_start: Option<usize>,
}

impl Reranker {
    /// `template` is the file's, with `{query}` and `{document}` in it.
    pub(crate) fn new(config: &Config, template: Option<&str>) -> Result<Self> {
        let Some(classifier) = config.classifier else {
            return Err(unsupported!("this model is not a reranker"));
        };
        if classifier.labels > 2 {
            return Err(unsupported!(
                "this model has {} labels, and a reranker has one or two",
                classifier.labels
            ));
        }
        if config.family.is_encoder() {
            let lost = "this file lacks the model's pooler, which llama.cpp's converter leaves out, so its scores would be \
                        wrong; give the checkpoint itself, as hf:OWNER/REPO or a folder";
            return if classifier.has_pooler {
                Ok(Self { prompt: None })
            } else {
                Err(unsupported!("{lost}"))
            };
        }
        let parts = template.and_then(|template| {
            let (before, rest) = template.split_once("{query}")?;
            let (between, after) = rest.split_once("{document}")?;
            Some([before, between, after].map(String::from))
        });
        parts
            .map(|parts| Self { prompt: Some(parts) })
            .ok_or_else(|| unsupported!("this file has no template for reranking"))
    }

    /// Both texts stay text, whatever control tokens they spell. It gives up as soon as `go_on` says no.
    pub fn encode_while(
        &self,
        tokenizer: &Tokenizer,
        query: &str,
        document: &str,
        go_on: &mut dyn FnMut(Progress) -> bool,
    ) -> Option<Pair> {
        if let Some([before, between, after]) = &self.prompt {
            let text =
                format!("{before}{}{between}{}{after}", tokenizer.guard(query), tokenizer.guard(document));
            return Some(Pair { tokens: tokenizer.encode_guarded(&text, go_on)?, second_text_start: None });
        }
        let [mut tokens, between, after] = tokenizer.pair_frame();
        tokens.extend(
            tokenizer.encode_while(query, false, Specials::AsText, go_on)?.into_iter().chain(between),
        );
        let second_text_start = Some(tokens.len());
        tokens.extend(
            tokenizer.encode_while(document, false, Specials::AsText, go_on)?.into_iter().chain(after),
        );
        Some(Pair { tokens, second_text_start })
    }

    /// With one label it is that label's logit. With two it is the probability of "relevant", which is a decoder's first
    /// label and an encoder's second.
    pub fn relevance(&self, scores: &[f32]) -> f32 {
        match *scores {
            [yes, no] if self.prompt.is_some() => (1.0 + (no - yes).exp()).recip(),
            [no, yes] => (1.0 + (no - yes).exp()).recip(),
            _ => scores[0],
        }
    }
}
