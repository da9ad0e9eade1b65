//! Making inputs from what the graph shows, for a user who brings none.

use super::pictures::{log_uniform, normal, photograph, signal};
use super::{Sample, Samples, Source};
use crate::decoder::{Decoder, Sampler};
use crate::interface::{Extent, Input, Interface, Role};
use fastrand::Rng;
use tract_core::internal::*;

/// Generated inputs can mislead, so a result is also checked on a kind that it was not fitted to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Shapes, and tokens as frequent as a language's.
    Natural,
    /// Textures, and tokens of a flatter distribution.
    Other,
}

pub struct Generator<'a> {
    interface: &'a Interface,
    usual: Extent,
    /// The tokens to draw from, likeliest first, where a tokenizer tells.
    words: Vec<u32>,
    /// The special tokens that go before and after a sequence.
    frame: [Vec<u32>; 2],
    /// The token that fills up a short sequence.
    padding: u32,
    /// The scale and offset of each channel of an image, where a preprocessor tells.
    normalization: Option<[(f32, f32); 4]>,
}

impl<'a> Generator<'a> {
    /// A tokenizer or preprocessor beside the model makes the inputs more like real ones. Neither is needed.
    #[allow(unused_mut, unused_variables, reason = "each feature adds what it knows")]
    pub fn new(interface: &'a Interface, source: &Source) -> Generator<'a> {
        let mut generator = Generator {
            interface,
            usual: interface.usual_extent(),
            words: vec![],
            frame: Default::default(),
            padding: 0,
            normalization: None,
        };
        #[cfg(feature = "text")]
        if let Some(vocabulary) = interface.vocabulary()
            && let Ok(tokenizer) = source.tokenizer()
            && tokenizer.fits(vocabulary)
        {
            (generator.words, generator.frame) = (tokenizer.ordinary_tokens(vocabulary), tokenizer.frame.clone());
            generator.padding = tokenizer.padding();
        }
        #[cfg(feature = "images")]
        if let Ok(preprocessor) = super::images::Preprocessor::find(source, None) {
            generator.normalization = Some(std::array::from_fn(|channel| preprocessor.normalization(channel)));
        }
        generator
    }

    /// One input of the usual size.
    pub fn usual(&self) -> TractResult<Sample> {
        self.sample(&mut Rng::with_seed(0), self.usual, Kind::Natural)
    }

    /// An endless run of samples. Sequences come at mixed lengths, and some are padded.
    pub fn stream(&self, seed: u64, kind: Kind, batch: usize) -> Samples<'_> {
        let mut rng = Rng::with_seed(seed);
        Box::new(std::iter::repeat_with(move || {
            let mut extent = Extent { batch, ..self.usual };
            if self.interface.vocabulary().is_some() && extent.length > 8 {
                let length = log_uniform(&mut rng, 8.0, extent.length as f32) as usize;
                extent = Some(Extent { length, ..extent })
                    .filter(|&shorter| self.interface.accepts(shorter))
                    .unwrap_or(extent);
            }
            let mut sample = self.sample(&mut rng, extent, kind)?;
            if self.interface.vocabulary().is_some() && rng.u8(..8) == 0 {
                self.pad(&mut rng, &mut sample, kind)?;
            }
            Ok(sample)
        }))
    }

    /// Makes from a quarter to seven eighths of a lone sequence padding, if the model has a mask to say so.
    fn pad(&self, rng: &mut Rng, sample: &mut Sample, kind: Kind) -> TractResult<()> {
        let inputs = &self.interface.inputs;
        let Some((ids, rows)) = inputs
            .iter()
            .enumerate()
            .find_map(|(at, input)| if let Role::Tokens(rows) = input.role { Some((at, rows)) } else { None })
        else {
            return Ok(());
        };
        let mask =
            inputs.iter().position(|input| input.role == Role::Mask && input.fact.shape == inputs[ids].fact.shape);
        let (Some(mask), &[1, length]) = (mask, sample.inputs[ids].shape()) else { return Ok(()) };
        let most = length - length / 4;
        let kept = rng.usize((length / 8).max(4).min(most)..=most);
        for (at, mut values, filler) in
            [(ids, self.tokens(rng, rows, kept, kind), self.padding), (mask, vec![1; kept], 0)]
        {
            values.resize(length, filler);
            sample.inputs[at] =
                Tensor::from_shape(&[1, length], &values)?.cast_to_dt(inputs[at].fact.datum_type)?.into_owned().into();
        }
        Ok(())
    }

    fn sample(&self, rng: &mut Rng, extent: Extent, kind: Kind) -> TractResult<Sample> {
        let inputs = self.interface.feed(extent, &mut |input, shape| self.content(rng, input, shape, kind))?;
        Ok(Sample { name: "generated inputs".into(), inputs })
    }

    fn content(&self, rng: &mut Rng, input: &Input, shape: &[usize], kind: Kind) -> TractResult<Tensor> {
        let len: usize = shape.iter().product();
        let batch = 0..shape.first().copied().unwrap_or(1);
        match input.role {
            _ if len == 0 => Tensor::zero::<f32>(shape),
            Role::Tokens(rows) => {
                let length = shape.last().copied().unwrap_or(1);
                Tensor::from_shape(
                    shape,
                    &(0..len / length).flat_map(|_| self.tokens(rng, rows, length, kind)).collect::<Vec<_>>(),
                )
            }
            Role::Image(axis) => {
                let (channels, sides) = (shape[axis], if axis == 1 { &shape[2..] } else { &shape[1..3] });
                let mut values = Vec::with_capacity(len);
                for _ in batch {
                    let ranges = self.image_ranges(rng, input);
                    let pixels = photograph(rng, sides[0], sides[1], channels, kind == Kind::Natural);
                    values.extend(
                        pixels
                            .iter()
                            .zip(ranges[..channels].iter().cycle())
                            .map(|(value, (scale, offset))| value * scale + offset),
                    );
                }
                Tensor::from_shape(&[shape[0], sides[0], sides[1], channels], &values)?.move_axis(3, axis)
            }
            Role::Signal => {
                let time = shape[shape.len() - 1];
                Tensor::from_shape(
                    shape,
                    &batch.flat_map(|_| signal(rng, len / shape[0] / time, time)).collect::<Vec<_>>(),
                )
            }
            _ => Tensor::from_shape(shape, &(0..len).map(|_| normal(rng)).collect::<Vec<_>>()),
        }
    }

    fn image_ranges(&self, rng: &mut Rng, input: &Input) -> [(f32, f32); 4] {
        // Pixels in [0, 1], in [-1, 1], and standardized are all common.
        const COMMON: [(f32, f32); 4] = [(1.0, 0.0), (2.0, -1.0), (4.4, -2.0), (4.4, -2.0)];
        if input.fact.datum_type.is_float() {
            self.normalization.unwrap_or([COMMON[rng.usize(..4)]; 4])
        } else {
            [(255.0, 0.0); 4]
        }
    }

    fn tokens(&self, rng: &mut Rng, rows: usize, length: usize, kind: Kind) -> Vec<u32> {
        let [before, after] = &self.frame;
        let framed = length > before.len() + after.len();
        let mut tokens = if framed { before.clone() } else { vec![] };
        while tokens.len() + if framed { after.len() } else { 0 } < length {
            tokens.push(self.token(rng, rows, kind));
        }
        tokens.extend(after.iter().take(length - tokens.len()));
        tokens
    }

    /// Vocabularies list frequent tokens early, after an alphabet and some reserved ones.
    fn token(&self, rng: &mut Rng, rows: usize, kind: Kind) -> u32 {
        let count = if self.words.is_empty() { rows } else { self.words.len() } as f32;
        let plateau = if kind == Kind::Natural && rng.bool() { count / 1000.0 } else { count / 32.0 };
        let rank = (log_uniform(rng, plateau, count + plateau) - plateau).min(count - 1.0) as usize;
        self.words.get(rank).copied().unwrap_or(rank as u32)
    }

    /// An endless run of the text that a language model writes from one random token each time.
    pub fn own_text(&self, mut decoder: Decoder) -> Samples<'_> {
        const LENGTH: usize = 192;
        let (mut rng, mut sampler, mut ready) = (Rng::with_seed(2), Sampler::new(1.0, 3), Vec::new());
        let (length, vocabulary) = (self.interface.length_near(LENGTH), self.interface.vocabulary().unwrap_or(1));
        let batch =
            if self.interface.inputs.iter().all(|input| input.fact.shape[0].to_usize().is_err()) { 16 } else { 1 };
        Box::new(std::iter::repeat_with(move || {
            if ready.is_empty() {
                let mut texts: Vec<Vec<u32>> =
                    (0..batch).map(|_| vec![self.token(&mut rng, vocabulary, Kind::Other)]).collect();
                decoder.reset();
                for position in 1..length {
                    let last: Vec<u32> = texts.iter().map(|text| text[position - 1]).collect();
                    let logits = decoder.step_batch(&last, batch)?.chunks(vocabulary);
                    texts.iter_mut().zip(logits).for_each(|(text, logits)| text.push(sampler.pick(logits)));
                }
                ready = texts;
            }
            let inputs = self.interface.feed_tokens(&ready.pop().unwrap_or_default(), 1, 0)?;
            Ok(Sample { name: "the model's own text".into(), inputs })
        }))
    }
}
