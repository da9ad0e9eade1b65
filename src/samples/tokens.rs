//! Sequences of tokens to generate inputs from: the written passages, or tokens drawn by their frequency.

use super::reading::Content;
use super::synthetic::log_uniform;
use fastrand::Rng;

/// One passage in this many is kept for checking.
const HELD_OUT: usize = 6;
/// Once every passage has been used, this share of a passage's tokens is drawn at random instead, so that few repeat.
const REPLACED: f32 = 0.25;

/// What a tokenizer tells of a model's tokens. Without one, it is all empty.
#[derive(Default)]
pub struct Language {
    /// The tokens to draw from, likeliest first.
    words: Vec<u32>,
    passages: Vec<Vec<u32>>,
    /// The special tokens that go before and after a sequence.
    pub frame: [Vec<u32>; 2],
    /// The token that fills up a short sequence.
    pub padding: u32,
}

impl Language {
    #[cfg(feature = "text")]
    pub fn new(tokenizer: &crate::text::Tokenizer, vocabulary: usize) -> tract_core::internal::TractResult<Language> {
        let mut passages = Vec::new();
        for line in super::synthetic::TEXT.lines() {
            passages.push(tokenizer.encode(line)?);
        }
        passages.retain(|passage| !passage.is_empty());
        let (words, frame, padding) =
            (tokenizer.ordinary_tokens(vocabulary), tokenizer.frame.clone(), tokenizer.padding());
        Ok(Language { words, passages, frame, padding })
    }

    pub fn has_prose(&self) -> bool {
        self.passages.len() >= HELD_OUT
    }

    /// Vocabularies list frequent tokens early, after an alphabet and some reserved ones.
    pub fn token(&self, rng: &mut Rng, rows: usize, content: Content) -> u32 {
        let count = if self.words.is_empty() { rows } else { self.words.len() } as f32;
        let plateau = if content != Content::RareTokens && rng.bool() { count / 1000.0 } else { count / 32.0 };
        let rank = (log_uniform(rng, plateau, count + plateau) - plateau).min(count - 1.0) as usize;
        self.words.get(rank).copied().unwrap_or(rank as u32).min(rows as u32 - 1)
    }

    pub fn writer(&self, held_out: bool) -> Writer<'_> {
        let chosen = self.passages.iter().enumerate().filter(|(line, _)| line.is_multiple_of(HELD_OUT) == held_out);
        Writer { language: self, passages: chosen.map(|(_, passage)| &passage[..]).collect(), used: 0 }
    }
}

/// Goes through the passages in turn.
pub struct Writer<'a> {
    language: &'a Language,
    passages: Vec<&'a [u32]>,
    used: usize,
}

impl Writer<'_> {
    pub fn starting_at(self, passage: usize) -> Self {
        Writer { used: passage, ..self }
    }

    /// A sequence with its special tokens, of a length in `lengths`. Prose ends with a passage if it can.
    pub fn sequence(&mut self, rng: &mut Rng, rows: usize, content: Content, lengths: [usize; 2]) -> Vec<u32> {
        let (language, [least, most]) = (self.language, lengths);
        let framed = most > language.frame[0].len() + language.frame[1].len();
        let [before, after] = language.frame.each_ref().map(|tokens| if framed { &tokens[..] } else { &[] });
        let mut tokens = before.to_vec();
        while tokens.len() + after.len() < least || tokens.len() == before.len() {
            if content != Content::Prose || self.passages.is_empty() {
                tokens.push(language.token(rng, rows, content));
                continue;
            }
            let (passage, fresh) = (self.passages[self.used % self.passages.len()], self.used < self.passages.len());
            let keep_or_draw = |&token: &u32| match (token as usize) < rows && (fresh || rng.f32() >= REPLACED) {
                true => token,
                false => language.token(rng, rows, content),
            };
            tokens.extend(passage.iter().map(keep_or_draw));
            self.used += 1;
        }
        tokens.truncate(most - after.len());
        tokens.extend(after);
        tokens
    }
}
