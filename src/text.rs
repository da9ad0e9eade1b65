//! Text in and out of a model, through a Hugging Face `tokenizer.json`.

use crate::decoder::{Decoder, Sampler};
use crate::output::read_json;
use serde::Serialize;
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::time::Instant;
use tokenizers::{DecodeOptions, EncodeOptions};
use tract_core::internal::*;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The special tokens that go before and after a text.
    pub(crate) frame: [Vec<u32>; 2],
}

/// Where the tokenizer of the model at `model` is looked for.
pub fn tokenizer_beside(model: &Path) -> PathBuf {
    model.with_file_name("tokenizer.json")
}

impl Tokenizer {
    pub fn open(path: &Path) -> TractResult<Tokenizer> {
        ensure!(path.is_file(), "there is no tokenizer at {}; name one with --tokenizer", path.display());
        let inner = tokenizers::from_file(path)
            .map_err(|error| anyhow!("{} is not a usable tokenizer: {error}", path.display()))?;
        let mut tokenizer = Tokenizer { inner, frame: Default::default() };
        let (bare, framed) = (tokenizer.encode("a")?, tokenizer.run("a", EncodeOptions::default())?);
        if let Some(start) = (0..framed.len()).find(|&start| framed[start..].starts_with(&bare)) {
            tokenizer.frame = [framed[..start].to_vec(), framed[start + bare.len()..].to_vec()];
        }
        Ok(tokenizer)
    }

    fn run(&self, text: &str, options: EncodeOptions) -> TractResult<Vec<u32>> {
        let encodings = self
            .inner
            .encode(text, &options.without_padding().without_truncation())
            .wait()
            .map_err(|error| anyhow!(error))?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    /// The text's own tokens.
    pub fn encode(&self, text: &str) -> TractResult<Vec<u32>> {
        self.run(text, EncodeOptions::no_specials())
    }

    /// `tokens` with the special tokens that the model expects around them.
    pub fn frame(&self, tokens: &[u32]) -> Vec<u32> {
        [&self.frame[0], tokens, &self.frame[1]].concat()
    }

    pub(crate) fn padding(&self) -> u32 {
        let listed = self.inner.get_padding().map(|padding| padding.pad_id);
        listed.or_else(|| ["[PAD]", "<pad>"].into_iter().find_map(|token| self.inner.token_to_id(token))).unwrap_or(0)
    }

    /// Whether this can be the tokenizer of a table with `vocabulary` rows, some of them padding.
    pub(crate) fn fits(&self, vocabulary: usize) -> bool {
        (vocabulary * 9 / 10..=vocabulary).contains(&self.inner.get_vocab_size(true))
    }

    /// The tokens under `vocabulary` that running text is made of, in the order of their ids. Special
    /// and reserved tokens are left out, and so are the rare lone characters that fill an alphabet.
    pub(crate) fn ordinary_tokens(&self, vocabulary: usize) -> Vec<u32> {
        let ordinary = |&id: &u32| {
            let text = self.inner.decode(&[id], &DecodeOptions::default()).unwrap_or_default();
            let text = text.trim_start_matches("##").trim();
            let bracketed = text.len() > 2 && text.starts_with(['[', '<']) && text.ends_with([']', '>']);
            !text.is_empty()
                && !bracketed
                && (text.is_ascii() || text.chars().count() > 1)
                && !text.contains(char::is_control)
        };
        (0..vocabulary as u32).filter(ordinary).collect()
    }

    /// A special token has no text.
    fn is_special(&self, token: u32) -> bool {
        let text = |options: DecodeOptions| self.inner.decode(&[token], &options).unwrap_or_default();
        text(DecodeOptions::default()).is_empty() && !text(DecodeOptions::keep_specials()).is_empty()
    }
}

/// When generation stops.
#[derive(Clone, Debug)]
pub struct GenerationConfig {
    /// The most tokens to add.
    pub max_tokens: usize,
    /// The tokens that end a text, besides the tokenizer's special ones.
    pub end_tokens: Vec<u32>,
    /// The positions that the model was trained for. A graph with rotary embeddings does not show them.
    pub positions: Option<usize>,
}

impl Default for GenerationConfig {
    fn default() -> GenerationConfig {
        GenerationConfig { max_tokens: 128, end_tokens: vec![], positions: None }
    }
}

impl GenerationConfig {
    /// From the `generation_config.json` and `config.json` beside the model at `model`. Neither need exist.
    pub fn beside(model: &Path) -> TractResult<GenerationConfig> {
        let mut config = GenerationConfig::default();
        for path in ["config.json", "generation_config.json"].map(|name| model.with_file_name(name)) {
            let Some(file) = read_json(&path)? else { continue };
            let keys = Some(&file["text_config"]).filter(|nested| nested.is_object()).unwrap_or(&file);
            let ends = match &keys["eos_token_id"] {
                Value::Null => Ok(config.end_tokens),
                Value::Array(_) => serde_json::from_value(keys["eos_token_id"].clone()),
                one => serde_json::from_value(one.clone()).map(|token| vec![token]),
            };
            config.end_tokens = ends.with_context(|| format!("the eos_token_id of {} is no token", path.display()))?;
            let positions = keys["max_position_embeddings"].as_u64().or(keys["n_positions"].as_u64());
            // Scaled rotary angles reach further. Some configurations list the length before scaling, and some after.
            let scaling = &keys["rope_scaling"];
            let before = scaling["original_max_position_embeddings"].as_u64().or(positions);
            let scaled = before.zip(scaling["factor"].as_f64()).map(|(len, factor)| (len as f64 * factor) as u64);
            config.positions = positions.max(scaled).map(|len| len as usize).or(config.positions);
        }
        Ok(config)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended the text.
    Stop,
    /// It has as many tokens as were asked for.
    Length,
    /// The model has no position for another token.
    Positions,
}

#[derive(Clone, Debug, Serialize)]
pub struct Generation {
    /// What follows the prompt.
    pub text: String,
    pub prompt_tokens: usize,
    pub tokens: usize,
    pub finish_reason: FinishReason,
    pub prompt_tokens_per_s: f64,
    /// The first token comes with the prompt, so this needs at least two.
    pub tokens_per_s: Option<f64>,
}

/// Continues `prompt`, and hands each piece of text to `stream` as it comes. A prompt that is longer
/// than the model's positions is refused.
pub fn generate(
    decoder: &mut Decoder,
    tokenizer: &Tokenizer,
    sampler: &mut Sampler,
    prompt: &str,
    config: &GenerationConfig,
    stream: &mut dyn FnMut(&str) -> TractResult<()>,
) -> TractResult<Generation> {
    let prompt = [&tokenizer.frame[0][..], &tokenizer.encode(prompt)?].concat();
    ensure!(!prompt.is_empty(), "the prompt is empty");
    let in_positions = |len: usize| config.positions.is_none_or(|positions| len <= positions);
    ensure!(
        in_positions(prompt.len()),
        "the prompt has {} tokens, and the model has positions for {}",
        prompt.len(),
        config.positions.unwrap_or_default()
    );
    decoder.reset();
    let start = Instant::now();
    let mut token = sampler.pick(decoder.step(&prompt)?);
    let (prompt_tokens, prompt_time) = (prompt.len(), start.elapsed());
    let mut pieces = tokenizer.inner.decode_stream(prompt, DecodeOptions::default());
    let (mut text, mut tokens, mut steps) = (String::new(), 0, 0);
    let finish_reason = loop {
        if config.max_tokens == 0 {
            break FinishReason::Length;
        }
        if config.end_tokens.contains(&token) || tokenizer.is_special(token) {
            break FinishReason::Stop;
        }
        if let Some(piece) = pieces.step(&[token]).map_err(|error| anyhow!(error))? {
            stream(&piece)?;
            text += &piece;
        }
        tokens += 1;
        if tokens == config.max_tokens {
            break FinishReason::Length;
        }
        if !decoder.has_room_for(1) || !in_positions(prompt_tokens + tokens) {
            break FinishReason::Positions;
        }
        token = sampler.pick(decoder.step(&[token])?);
        steps += 1;
    };
    let tokens_per_s = (steps > 0).then(|| f64::from(steps) / (start.elapsed() - prompt_time).as_secs_f64());
    Ok(Generation {
        text,
        prompt_tokens,
        tokens,
        finish_reason,
        prompt_tokens_per_s: prompt_tokens as f64 / prompt_time.as_secs_f64(),
        tokens_per_s,
    })
}
