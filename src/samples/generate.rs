//! Making inputs from what the graph and the files beside it show, for a user who brings none.

use super::reading::{Content, Reading, Scaling, UNFITTED};
use super::synthetic::{RATE, log_mel, log_uniform, music, normal, page, photograph, speech};
use super::tokens::{Language, Writer};
use super::{Sample, Samples, Source};
use crate::decoder::{Decoder, Sampler};
use crate::interface::{Extent, Input, Interface, Role};
use fastrand::Rng;
use rayon::prelude::*;
use tract_core::internal::*;

/// A row of audio that is shorter than this is a frame of a stream, and the next row goes on from it.
const LONGEST_FRAME: usize = 4096;

pub struct Generator<'a> {
    interface: &'a Interface,
    usual: Extent,
    language: Language,
    /// The input that a reading's scaling is for.
    scaled: Option<usize>,
    /// Its scaling, where a preprocessor's configuration gives it.
    configured: Option<Scaling>,
    /// The files beside the model that could not be used, and why.
    pub notes: Vec<String>,
}

impl<'a> Generator<'a> {
    /// A tokenizer or a configuration beside the model makes the inputs more like real ones. None is needed.
    pub fn new(interface: &'a Interface, source: &Source) -> Generator<'a> {
        let inputs = &interface.inputs;
        let scaled = (0..inputs.len())
            .filter(|&at| inputs[at].role.is_data() && inputs[at].range.is_none_or(|[low, high]| low < high));
        let mut generator = Generator {
            interface,
            usual: interface.usual_extent(),
            language: Language::default(),
            scaled: scaled.min_by_key(|&at| (inputs[at].role == Role::Numbers, !inputs[at].fact.datum_type.is_float())),
            configured: None,
            notes: vec![],
        };
        for read in [Generator::read_tokenizer, Generator::read_start_token, Generator::read_preprocessor] {
            if let Err(error) = read(&mut generator, source) {
                generator.notes.push(format!("Inputs were generated without a file beside the model: {error:#}."));
            }
        }
        generator
    }

    #[allow(unused_variables, reason = "a tokenizer needs the text feature")]
    fn read_tokenizer(&mut self, source: &Source) -> TractResult<()> {
        #[cfg(feature = "text")]
        if let Some(vocabulary) = self.interface.vocabulary()
            && let Some(path) = source.tokenizer_path().filter(|path| source.tokenizer.is_some() || path.exists())
        {
            let tokenizer = crate::text::Tokenizer::open(&path)?;
            ensure!(tokenizer.fits(vocabulary), "{} does not have the model's {vocabulary} tokens", path.display());
            self.language = Language::new(&tokenizer, vocabulary)?;
        }
        Ok(())
    }

    /// The text of a decoder that follows an encoder starts with a token of its own.
    fn read_start_token(&mut self, source: &Source) -> TractResult<()> {
        let Some(rows) = self.interface.vocabulary().filter(|_| self.follows_an_encoder()) else { return Ok(()) };
        for name in ["config.json", "generation_config.json"] {
            let start = source.config(name)?["decoder_start_token_id"].as_u64().filter(|&token| token < rows as u64);
            start.into_iter().for_each(|token| self.language.frame = [vec![token as u32], vec![]]);
        }
        Ok(())
    }

    fn read_preprocessor(&mut self, source: &Source) -> TractResult<()> {
        let Some(input) = self.scaled_input().filter(|input| input.range.is_none() && input.fact.datum_type.is_float())
        else {
            return Ok(());
        };
        let config = || source.config("preprocessor_config.json");
        self.configured = match input.role {
            #[cfg(feature = "images")]
            Role::Image(_) => super::images::configured_scaling(source)?,
            Role::Waveform => (config()?["do_normalize"] == true).then(Scaling::standard_waveform),
            Role::Spectrogram(_) => {
                (config()?["feature_extractor_type"] == "WhisperFeatureExtractor").then(Scaling::whisper_spectrogram)
            }
            _ => None,
        };
        Ok(())
    }

    fn scaled_input(&self) -> Option<&'a Input> {
        self.scaled.map(|at| &self.interface.inputs[at])
    }

    /// The position of the input that a reading's scaling is for.
    pub fn scaled(&self) -> Option<usize> {
        self.scaled
    }

    /// Whether the model takes tokens beside a sequence of numbers, as a decoder takes its encoder's output.
    pub fn follows_an_encoder(&self) -> bool {
        self.interface.vocabulary().is_some()
            && self.scaled_input().is_some_and(|input| input.role == Role::Numbers && input.fact.rank() == 3)
    }

    /// The scalings that the graph and the files leave open, the commonest first.
    pub fn scalings(&self) -> Vec<Option<Scaling>> {
        match (self.scaled_input(), &self.configured) {
            (Some(input), None) => Scaling::of(input).into_iter().map(Some).collect(),
            (_, configured) => vec![configured.clone()],
        }
    }

    /// What the inputs may hold, each with its share of the samples. `writes` says whether the model can write its own text.
    pub fn contents(&self, writes: bool) -> Vec<(Content, f64)> {
        let media = self.scaled_input().filter(|input| input.role != Role::Numbers);
        let role = media.or(self.interface.main_input()).map_or(Role::Numbers, |input| input.role);
        let prose = self.language.has_prose();
        match role {
            Role::Tokens(_) if writes && self.follows_an_encoder() => {
                let written = if prose { Content::Prose } else { Content::Tokens };
                vec![(written, 1.0), (Content::OwnText, 0.5)]
            }
            Role::Tokens(_) if writes => {
                [(Content::OwnText, 1.0)].into_iter().chain(prose.then_some((Content::Prose, 0.5))).collect()
            }
            Role::Tokens(_) if prose => vec![(Content::Prose, 1.0), (Content::Tokens, UNFITTED)],
            role => Content::of(role).into(),
        }
    }

    /// One input of the usual size, by the commonest reading.
    pub fn usual(&self) -> TractResult<Sample> {
        let reading = Reading { content: self.contents(false)[0].0, scaling: self.scalings().swap_remove(0) };
        let (mut rng, mut writer) = (Rng::with_seed(0), self.language.writer(false));
        self.sample(&mut rng, &mut writer, &reading, self.usual, None)
    }

    /// An endless run of samples. Sequences come at mixed lengths, and some are padded. Those that are `held_out` share
    /// nothing with the others. The scaling changes nothing but the scale, so two runs that differ in it can be compared.
    pub fn stream(&self, reading: Reading, held_out: bool, batch: usize) -> Samples<'_> {
        let kind = (reading.content as u64) << 1 | u64::from(held_out);
        let rng = move |index: u64| Rng::with_seed(index << 8 | kind);
        if let Some(rows) = self.interface.vocabulary().filter(|_| reading.content.is_text()) {
            let (mut rng, mut writer) = (rng(0), self.language.writer(held_out));
            return Box::new(std::iter::repeat_with(move || self.text(&mut rng, &mut writer, &reading, rows)));
        }
        let make = move |index: u64| {
            let mut writer = self.language.writer(held_out).starting_at(index as usize);
            self.sample(&mut rng(index), &mut writer, &reading, Extent { batch, ..self.usual }, None)
        };
        let wave = rayon::current_num_threads().min(4);
        Box::new(
            (0..)
                .step_by(wave)
                .flat_map(move |first| (first..first + wave as u64).into_par_iter().map(&make).collect::<Vec<_>>()),
        )
    }

    fn text(&self, rng: &mut Rng, writer: &mut Writer, reading: &Reading, rows: usize) -> TractResult<Sample> {
        // A decoder writes a token in each run, so its own text is short.
        const OWN_LENGTH: usize = 10;
        let inputs = &self.interface.inputs;
        let ids = self.interface.main_input().context("a model with a vocabulary takes tokens")?;
        let mask = inputs.iter().position(|input| input.role == Role::Mask && input.fact.shape == ids.fact.shape);
        let shape = |length: usize| {
            ids.fact.shape.eval_to_usize(&self.interface.symbols(Extent { length, ..self.usual })).map(Cow::into_owned)
        };
        let longest = shape(self.usual.length)?;
        if longest[0] != 1 || longest[1] < 8 {
            return self.sample(rng, writer, reading, self.usual, None);
        }
        let (longest, wanted) = (longest[1], log_uniform(rng, 8.0, longest[1] as f32) as usize);
        let lengths = match reading.content {
            // Most real inputs are one sentence.
            Content::Prose => [if rng.u8(..3) == 0 { wanted } else { 1 }, longest],
            Content::OwnText => [OWN_LENGTH.min(longest); 2],
            _ => [wanted; 2],
        };
        let mut tokens = writer.sequence(rng, rows, reading.content, lengths);
        let padded = mask.is_some() && rng.u8(..8) == 0;
        let mut length = if padded {
            ((tokens.len() as f32 * log_uniform(rng, 1.3, 8.0)) as usize).min(longest)
        } else {
            tokens.len()
        };
        if shape(length)?[1] != length || !self.interface.accepts(Extent { length, ..self.usual }) {
            length = longest;
        }
        if mask.is_none() && tokens.len() < length {
            tokens = writer.sequence(rng, rows, reading.content, [length; 2]);
        }
        let mut shown = vec![1u32; tokens.len()];
        tokens.resize(length, self.language.padding);
        shown.resize(length, 0);
        let mut sample = self.sample(rng, writer, reading, Extent { length, ..self.usual }, Some(&tokens))?;
        if let Some(mask) = mask {
            sample.inputs[mask] =
                Tensor::from_shape(&[1, length], &shown)?.cast_to_dt(inputs[mask].fact.datum_type)?.into_owned().into();
        }
        Ok(sample)
    }

    /// `tokens` are those of a model that takes one sequence of them, if they have been chosen.
    fn sample(
        &self,
        rng: &mut Rng,
        writer: &mut Writer,
        reading: &Reading,
        extent: Extent,
        tokens: Option<&[u32]>,
    ) -> TractResult<Sample> {
        let inputs = self.interface.feed(extent, &mut |input, shape| {
            let length = shape.last().copied().unwrap_or(1);
            let like_scaled =
                self.scaled_input().is_some_and(|scaled| (scaled.role, scaled.range) == (input.role, input.range));
            let scaling =
                reading.scaling.clone().filter(|_| like_scaled).unwrap_or_else(|| Scaling::of(input).swap_remove(0));
            let kinds = Content::of(input.role);
            let content = kinds.iter().map(|kind| kind.0).find(|&kind| kind == reading.content);
            match (input.role, tokens) {
                _ if shape.contains(&0) => Tensor::zero::<f32>(shape),
                (Role::Tokens(_), Some(tokens)) => Tensor::from_shape(shape, tokens),
                (Role::Tokens(rows), None) => {
                    let sequences = 0..shape.iter().product::<usize>() / length;
                    let content = content.unwrap_or(Content::Prose);
                    Tensor::from_shape(
                        shape,
                        &sequences.flat_map(|_| writer.sequence(rng, rows, content, [length; 2])).collect::<Vec<_>>(),
                    )
                }
                _ => data(rng, input, shape, content.unwrap_or(kinds[0].0), &scaling),
            }
        })?;
        Ok(Sample { name: format!("generated {reading}"), inputs })
    }

    /// An endless run of the text that a language model writes from one random token each time.
    pub fn own_text(&self, mut decoder: Decoder) -> Samples<'_> {
        const LENGTH: usize = 192;
        let (mut rng, mut sampler, mut ready) = (Rng::with_seed(2), Sampler::new(1.0, 3), Vec::new());
        let (length, vocabulary) = (self.interface.length_near(LENGTH), self.interface.vocabulary().unwrap_or(1));
        let batched = self
            .interface
            .inputs
            .iter()
            .all(|input| input.fact.shape.first().is_none_or(|dim| dim.to_usize().is_err()));
        let batch = if batched && self.interface.accepts(Extent { batch: 16, length, past: 0 }) { 16 } else { 1 };
        Box::new(std::iter::repeat_with(move || {
            if ready.is_empty() {
                let mut texts: Vec<Vec<u32>> =
                    (0..batch).map(|_| vec![self.language.token(&mut rng, vocabulary, Content::RareTokens)]).collect();
                decoder.reset();
                for position in 1..length {
                    let last: Vec<u32> = texts.iter().map(|text| text[position - 1]).collect();
                    let logits = decoder.step_batch(&last, batch)?.chunks(vocabulary);
                    texts.iter_mut().zip(logits).for_each(|(text, logits)| text.push(sampler.pick(logits)));
                }
                ready = texts;
            }
            let inputs = self.interface.feed_tokens(&ready.pop().unwrap_or_default(), 1, 0)?;
            Ok(Sample { name: Content::OwnText.to_string(), inputs })
        }))
    }
}

/// The values of an input that holds an image, a sound or numbers.
fn data(rng: &mut Rng, input: &Input, shape: &[usize], content: Content, scaling: &Scaling) -> TractResult<Tensor> {
    let (len, rank) = (shape.iter().product::<usize>(), shape.len());
    // Content is made with its channels or bands innermost, and they are then moved to this axis.
    let inner = match input.role {
        Role::Image(axis) => axis,
        Role::Spectrogram(time) => 2 * rank - 3 - time,
        _ => rank.saturating_sub(1),
    };
    let mut made: TVec<usize> = shape.into();
    made.get_mut(inner..).filter(|axes| !axes.is_empty()).into_iter().for_each(|axes| axes.rotate_left(1));
    let mut values = Vec::with_capacity(len);
    while values.len() < len {
        values.extend(match (input.role, &made[..]) {
            (Role::Image(_), &[.., height, width, channels]) => match content {
                Content::Print => page(rng, height, width, channels),
                _ => photograph(rng, height, width, channels, content == Content::Scenes),
            },
            (Role::Spectrogram(_), &[.., frames, bands]) => log_mel(frames, bands, |most| {
                // A long fixed window is often padded.
                let len =
                    if most > 10 * RATE as usize { (most as f32 * (0.2 + rng.f32()).min(1.0)) as usize } else { most };
                sound(rng, content, len).into_iter().map(|sample| 0.08 * sample).collect()
            }),
            (Role::Waveform, &[.., samples]) => {
                sound(rng, content, if samples < LONGEST_FRAME { len } else { samples })
            }
            _ if content == Content::SparseNumbers => (0..len).map(|_| normal(rng) * normal(rng)).collect(),
            _ => (0..len).map(|_| normal(rng)).collect(),
        });
    }
    let channels = if let Role::Image(axis) = input.role { shape[axis] } else { 1 };
    let [low, high] = input.range.unwrap_or([f32::MIN, f32::MAX]);
    for (value, channel) in values.iter_mut().zip((0..channels).map(|channel| channel % 3).cycle()) {
        *value = (*value * scaling.scale[channel] + scaling.offset[channel]).clamp(low, high);
        *value = if input.fact.datum_type.is_float() { *value } else { value.round() };
    }
    let tensor = Tensor::from_shape(&made, &values)?;
    if rank > 1 { tensor.move_axis(rank - 1, inner) } else { Ok(tensor) }
}

/// Recordings differ in loudness.
fn sound(rng: &mut Rng, content: Content, len: usize) -> Vec<f32> {
    let gain = log_uniform(rng, 0.5, 1.5);
    let samples = match content {
        Content::Speech => speech(rng, len),
        Content::Music => music(rng, len),
        _ => (0..len).map(|_| normal(rng)).collect(),
    };
    samples.into_iter().map(|sample| gain * sample).collect()
}
