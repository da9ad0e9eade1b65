//! Giving generated samples the history that real ones have: a stream's state, and the tokens that a decoder wrote.

use super::graph::CalibrationGraph;
use crate::decoder::{Sampler, logits_position};
use crate::interface::Role;
use crate::ops::floats;
use crate::samples::{Content, Sample};
use tract_core::internal::*;

/// A state is warmed up by up to this many runs.
const WARM_UP: usize = 8;
/// A decoder's own text is drawn at this temperature. Real text is seldom as unlikely as a plain draw.
const TEMPERATURE: f32 = 0.7;

impl CalibrationGraph {
    /// How many runs [`CalibrationGraph::add_history`] takes for a sample, on average.
    pub(super) fn history_runs(&self, sample: &Sample, content: Content) -> f64 {
        let has_state = self.interface.inputs.iter().any(|input| matches!(input.role, Role::State(_)));
        let written = self.unwritten_tokens(content).map_or(0, |(tokens, _)| sample.inputs[tokens].len());
        written as f64 + if has_state { WARM_UP as f64 / 2.0 } else { 0.0 }
    }

    /// The positions of the tokens and the logits, if the samples are to be the model's own text and a `Decoder` could
    /// not write it, as the model needs other inputs too.
    fn unwritten_tokens(&self, content: Content) -> Option<(usize, usize)> {
        let inputs = &self.interface.inputs;
        let conditioned = content == Content::OwnText && inputs.iter().any(|input| input.role.is_data());
        let tokens = inputs.iter().position(|input| conditioned && matches!(input.role, Role::Tokens(_)));
        tokens.zip(logits_position(&self.model, &self.interface))
    }

    /// `seed` tells this sample from the others.
    pub(super) fn add_history(&self, sample: &Sample, content: Content, seed: usize) -> TractResult<Sample> {
        let mut sample = sample.clone();
        let state = |(at, input): (usize, &crate::interface::Input)| {
            if let Role::State(output) = input.role { Some((at, output)) } else { None }
        };
        let states: Vec<(usize, usize)> = self.interface.inputs.iter().enumerate().filter_map(state).collect();
        for back in (1..=if states.is_empty() { 0 } else { (seed + WARM_UP / 2) % (WARM_UP + 1) }).rev() {
            // The rows of a batch of frames follow each other in time, so the rows before one are its past.
            let mut earlier = sample.clone();
            for (_, value) in self.interface.inputs.iter().zip(&mut earlier.inputs).filter(|(input, value)| {
                input.role.is_data() && value.rank() > 1 && !back.is_multiple_of(value.shape()[0])
            }) {
                let (rows, shift) = (value.shape()[0], back % value.shape()[0]);
                *value =
                    Tensor::stack_tensors(0, &[value.slice(0, rows - shift, rows)?, value.slice(0, 0, rows - shift)?])?
                        .into();
            }
            let outputs = self.run(&earlier)?;
            for &(input, output) in &states {
                if outputs[output].shape() == sample.inputs[input].shape() {
                    sample.inputs[input] = outputs[output].clone();
                }
            }
        }
        if let Some((input, logits)) = self.unwritten_tokens(content) {
            let (like, mut sampler) = (sample.inputs[input].clone(), Sampler::new(TEMPERATURE, seed as u64));
            let (mut tokens, length) =
                (like.cast_to::<u32>()?.try_as_plain_ram()?.as_slice::<u32>()?.to_vec(), like.shape()[1]);
            // A token depends only on those before it, so the ones still to be written may stay as they are.
            for position in 1..length {
                let scores = self.run(&sample)?.swap_remove(logits).cast_to::<f32>()?.into_owned();
                let rows = floats(&scores)?.chunks(scores.shape()[2]).skip(position - 1).step_by(length);
                tokens.chunks_mut(length).zip(rows).for_each(|(text, row)| text[position] = sampler.pick(row));
                sample.inputs[input] =
                    Tensor::from_shape(like.shape(), &tokens)?.cast_to_dt(like.datum_type())?.into_owned().into();
            }
        }
        Ok(sample)
    }
}
