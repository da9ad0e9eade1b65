//! Which readings of its inputs a model responds to as it would to real data.
//!
//! There are three kinds of evidence. A graph that normalizes an input brings the right scaling to a usual one. A trained
//! first layer gives values of about 1, and its bias may cancel the input's mean. And the outputs of a trained model move with its input, without blowing up.

use super::graph::CalibrationGraph;
use crate::evaluate::Form;
use crate::interface::flow::readers;
use crate::ops::{Linear, floats};
use crate::samples::{Content, Generator, Reading, Sample, Samples, Scaling};
use tract_core::internal::*;
use tract_core::ops::cnn::Conv;

/// The scale and offset that pixels from 0 to 1 have when a first layer gets them: as they are, from -1 to 1, and standardized.
const USUAL_PIXELS: [[f64; 2]; 3] = [[1.0, 0.0], [2.0, -1.0], [4.4, -2.0]];
/// A scaling stays if it is no further than this from the best one, in the distance from those.
const NORMALIZED_TOLERANCE: f64 = 0.35;
/// What varies in a first layer's output has about this size. A scaling stays if it is within `DRIVE_RANGE` times of
/// that, or within `DRIVE_TOLERANCE` times of the nearest scaling's.
const USUAL_DRIVE: f64 = 1.0;
const DRIVE_RANGE: f64 = 6.0;
const DRIVE_TOLERANCE: f64 = 2.5;
/// A first layer's bias cancels the mean of pixels that are never negative if, on another scaling, mid-grey gives an output
/// this many times as large. It is 1.4 to 1.6 in three classifiers with that folded in, and up to 1.1 in six without.
const OFF_CENTRE: f64 = 1.3;
const MID_GREY: f32 = 0.47;
/// Outputs are dead if they all move by less than this part of their size, or of what they do on the liveliest content.
const DEAD: f64 = 0.05;
const DEAD_BESIDE: f64 = 0.45;
/// A scaling is absurd if the last layers' values are this many times as large as with a gentler one.
const ABSURD: f64 = 1.6;
/// Real samples are wrong for the model if their drive is this many times off from that of every plausible scaling.
const WRONG_DRIVE: f64 = 12.0;

/// How an input arrives at the first layer that it reaches.
#[derive(Clone, Copy, Debug)]
struct Arrival {
    /// The mean and deviation of the input, and of what the layer gets.
    given: [f64; 2],
    normalized: [f64; 2],
    /// The size of the part of the layer's output that comes from the input's variation.
    drive: f64,
    /// The size of the layer's output.
    size: f64,
}

/// How a model responds to a few samples.
#[derive(Clone, Debug)]
struct Response {
    /// By output: its size, and how far it moves from one sample to the next.
    sizes: Vec<f64>,
    spreads: Vec<f64>,
    /// The geometric mean of the size of what the later half of the products give.
    depth: f64,
}

/// The mean and the deviation.
fn moments(tensor: &Tensor) -> TractResult<[f64; 2]> {
    let tensor = tensor.cast_to::<f32>()?;
    let (values, len) = (floats(&tensor)?.iter().copied().map(f64::from), tensor.len().max(1) as f64);
    let mean = values.clone().sum::<f64>() / len;
    Ok([mean, (values.map(|value| (value - mean).powi(2)).sum::<f64>() / len).sqrt()])
}

fn size(tensor: &Tensor) -> TractResult<f64> {
    moments(tensor).map(|[mean, deviation]| mean.hypot(deviation))
}

/// The root mean square of the difference. Tensors of other shapes have nothing in common.
fn distance(a: &Tensor, b: &Tensor) -> TractResult<f64> {
    if a.shape() != b.shape() {
        return Ok(size(a)?.hypot(size(b)?));
    }
    let (a, b) = (a.cast_to::<f32>()?, b.cast_to::<f32>()?);
    let squares = floats(&a)?.iter().zip(floats(&b)?).map(|(a, b)| f64::from(a - b).powi(2));
    Ok((squares.sum::<f64>() / a.len().max(1) as f64).sqrt())
}

impl Arrival {
    /// How far the graph leaves pixels from a usual scaling, if it normalizes them.
    fn misfit(&self, scaling: &Scaling) -> f64 {
        let [scale, offset] = [scaling.scale[1], scaling.offset[1]].map(f64::from);
        let pixels = [(self.given[0] - offset) / scale, self.given[1] / scale];
        let apart = |[mean, deviation]: [f64; 2], [usual_mean, usual]: [f64; 2]| {
            (deviation / usual).ln().abs() + (mean - usual_mean).abs() / usual
        };
        match apart(self.normalized, self.given) > 0.2 {
            true => USUAL_PIXELS
                .map(|[scale, offset]| apart(self.normalized, [pixels[0] * scale + offset, pixels[1] * scale]))
                .into_iter()
                .fold(f64::INFINITY, f64::min),
            false => 0.0,
        }
    }

    /// The logarithm of how many times off its drive is.
    fn strain(&self) -> f64 {
        Some((self.drive / USUAL_DRIVE).ln().abs()).filter(|strain| !strain.is_nan()).unwrap_or(f64::INFINITY)
    }
}

impl Response {
    /// One output may be the same for every input, as a detector's anchors are.
    fn is_dead(&self) -> bool {
        let moves = self.spreads.iter().zip(&self.sizes).any(|(spread, size)| *spread > DEAD * size);
        !(self.depth.is_finite() && (moves || self.spreads.is_empty()))
    }

    /// The part of the liveliest response's movement that this one has, in the output where that is least.
    fn liveliness(&self, all: &[&Response]) -> f64 {
        let part = |(output, spread): (usize, &f64)| {
            let most = all.iter().map(|other| other.spreads[output]).fold(0.0, f64::max);
            if most > 0.0 { spread / most } else { 1.0 }
        };
        self.spreads.iter().enumerate().map(part).map(|part| if part.is_nan() { 0.0 } else { part }).fold(1.0, f64::min)
    }
}

impl CalibrationGraph {
    /// `None` if the input reaches no layer.
    fn arrival(&self, input: usize, samples: &[Sample]) -> TractResult<Option<Arrival>> {
        let reached = readers(&self.model, self.model.inputs[input], &|node, _| !node.op_is::<Linear>());
        let is_first = |id: usize| {
            reached
                .iter()
                .any(|&(node, slot)| node.id == id && slot == 0 && (node.op_is::<Linear>() || node.op_is::<Conv>()))
        };
        rule_if_some!(step = self.steps.iter().position(|step| is_first(step.0)));
        let node = self.model.node(self.steps[step].0);
        let mut op = node.op.clone();
        if let Some(linear) = op.downcast_mut::<Linear>() {
            linear.branches.iter_mut().for_each(|branch| {
                (branch.main.activation, branch.gate, branch.rectify) = (Default::default(), None, false)
            });
        }
        let measure = |_, sample: &Sample| {
            let mut pass = self.start(sample);
            self.advance(&self.model, &mut pass, 0..step)?;
            let mut inputs = pass.inputs(&self.model, node)?;
            let ([mean, deviation], [given_mean, given]) = (moments(&inputs[0])?, moments(&sample.inputs[input])?);
            pass.step_on(inputs.clone(), node, &*op, &[])?;
            let varied = pass.value(&self.model, node.id.into())?;
            inputs[0] =
                tensor0(mean).cast_to_dt(inputs[0].datum_type())?.broadcast_scalar_to_shape(inputs[0].shape())?.into();
            pass.step_on(inputs, node, &*op, &[])?;
            Ok([
                given_mean,
                given,
                mean,
                deviation,
                distance(&varied, &*pass.value(&self.model, node.id.into())?)?,
                size(&varied)?,
            ])
        };
        let all = self.map(samples, measure)?;
        let [given_mean, given, mean, deviation, drive, size] =
            std::array::from_fn(|part| all.iter().map(|one| one[part]).sum::<f64>() / all.len() as f64);
        Ok(Some(Arrival { given: [given_mean, given], normalized: [mean, deviation], drive, size }))
    }

    fn response(&self, samples: &[Sample]) -> TractResult<Response> {
        let products: Vec<usize> =
            (0..self.steps.len()).filter(|&step| self.model.node(self.steps[step].0).op_is::<Linear>()).collect();
        let later = &products[products.len() / 2..];
        let run = |sample: &Sample| {
            let (mut pass, mut next, mut logs) = (self.start(sample), 0, 0.0);
            for &step in later {
                self.advance(&self.model, &mut pass, next..step + 1)?;
                (next, logs) =
                    (step + 1, logs + size(&*pass.value(&self.model, self.steps[step].0.into())?)?.max(1e-30).ln());
            }
            self.advance(&self.model, &mut pass, next..self.steps.len())?;
            TractResult::Ok((pass.outputs(&self.model)?, logs / later.len().max(1) as f64))
        };
        let runs = self.map(samples, |_, sample| {
            run(sample).with_context(|| format!("cannot run the model on {}", sample.name))
        })?;
        let mean = |values: TractResult<Vec<f64>>| {
            values.map(|values| (values.iter().map(|x| x * x).sum::<f64>() / values.len().max(1) as f64).sqrt())
        };
        let (mut sizes, mut spreads) = (vec![], vec![]);
        for (at, _) in
            self.outputs.iter().enumerate().filter(|(_, output)| output.ranked && output.form != Form::Labels)
        {
            sizes.push(mean(runs.iter().map(|run| Ok(moments(&run.0[at])?[1])).collect())?);
            spreads.push(mean(runs.windows(2).map(|pair| distance(&pair[0].0[at], &pair[1].0[at])).collect())?);
        }
        Ok(Response { sizes, spreads, depth: (runs.iter().map(|run| run.1).sum::<f64>() / runs.len() as f64).exp() })
    }
}

/// Tries readings on a graph.
pub struct Trial<'a> {
    pub graph: &'a CalibrationGraph,
    pub generator: &'a Generator<'a>,
    /// The rows of each sample.
    pub batch: usize,
}

impl Trial<'_> {
    fn stream(&self, content: Content, scaling: &Option<Scaling>) -> Samples<'_> {
        self.generator.stream(Reading { content, scaling: scaling.clone() }, true, self.batch)
    }

    fn samples(&self, content: Content, scaling: &Option<Scaling>) -> TractResult<Vec<Sample>> {
        /// The work that the samples of one reading may take, if there are more than two. Making a byte of input takes some too.
        const WORK: f64 = 1.5e10;
        const MAKING: f64 = 1000.0;
        let mut stream = self.stream(content, scaling);
        let first = stream.next().context("a stream is endless")??;
        let cost = self.graph.cost(&first);
        let count = (WORK / (cost.work + MAKING * cost.input_bytes)) as usize;
        [Ok(first)]
            .into_iter()
            .chain(stream)
            .take(count.min(self.graph.memory.runs_at_once(cost.live_bytes)).clamp(2, 6))
            .collect()
    }

    fn arrival(&self, content: Content, scaling: &Option<Scaling>) -> TractResult<Option<Arrival>> {
        rule_if_some!(input = self.generator.scaled());
        self.graph.arrival(input, &self.stream(content, scaling).take(2).collect::<TractResult<Vec<_>>>()?)
    }

    /// The size of the first layer's output for a mid-grey image.
    fn at_rest(&self, scaling: &Option<Scaling>) -> TractResult<f64> {
        let (input, Scaling { scale, offset, .. }) =
            self.generator.scaled().zip(scaling.as_ref()).context("an image has a scaling")?;
        let mut grey = self.stream(Content::Scenes, scaling).next().context("a stream is endless")??;
        let value = tensor0(MID_GREY * scale[1] + offset[1]).cast_to_dt(grey.inputs[input].datum_type())?.into_owned();
        grey.inputs[input] = value.broadcast_scalar_to_shape(grey.inputs[input].shape())?.into();
        Ok(self.graph.arrival(input, &[grey])?.map_or(0.0, |arrival| arrival.size))
    }

    /// Keeps only the scaling whose pixels are never negative, if the first layer is centred on it. A layer that is centred on
    /// zero shows nothing, since one with no bias is too.
    fn drop_off_centre(&self, tier: &mut Vec<(Option<Scaling>, Arrival)>) -> TractResult<()> {
        let from_zero =
            |one: &(Option<Scaling>, Arrival)| one.0.as_ref().is_some_and(|scaling| scaling.offset[1] == 0.0);
        if let Some((scaling, _)) = tier.iter().find(|one| from_zero(one)).filter(|_| tier.len() > 1) {
            let least = self.at_rest(scaling)?;
            let stays = |one| Ok(from_zero(one) || self.at_rest(&one.0)? <= OFF_CENTRE * least);
            let mut kept = tier.iter().map(stays).collect::<TractResult<Vec<_>>>()?.into_iter();
            tier.retain(|_| kept.next() == Some(true));
        }
        Ok(())
    }

    /// The scalings in tiers, going by how they arrive. Each tier is the gentlest first.
    fn tiers(&self, content: Content) -> TractResult<Vec<Vec<Option<Scaling>>>> {
        let (scalings, mut left) = (self.generator.scalings(), vec![]);
        for scaling in scalings.iter().filter(|_| scalings.len() > 1) {
            left.extend(
                self.arrival(content, scaling)?
                    .filter(|arrival| arrival.given[1] > 0.0)
                    .map(|arrival| (scaling.clone(), arrival)),
            );
        }
        if left.is_empty() {
            return Ok(vec![scalings[..1].to_vec()]);
        }
        let misfit = |(scaling, arrival): &(Option<Scaling>, Arrival)| {
            scaling.as_ref().filter(|_| content == Content::Scenes).map_or(0.0, |scaling| arrival.misfit(scaling))
        };
        left.sort_by(|a, b| a.1.given[1].total_cmp(&b.1.given[1]));
        let mut tiers = Vec::new();
        while !left.is_empty() {
            let best = left.iter().map(misfit).fold(f64::INFINITY, f64::min);
            let fits = |one: &(Option<Scaling>, Arrival)| misfit(one).min(f64::MAX) <= best + NORMALIZED_TOLERANCE;
            let least = left.iter().filter(|one| fits(one)).map(|one| one.1.strain()).fold(f64::INFINITY, f64::min);
            let most = DRIVE_RANGE.ln().max(least + DRIVE_TOLERANCE.ln());
            let mut tier: Vec<_> = left.extract_if(.., |one| fits(one) && one.1.strain() <= most).collect();
            if content == Content::Scenes {
                self.drop_off_centre(&mut tier)?;
            }
            tiers.push(tier.into_iter().map(|one| one.0).collect());
        }
        Ok(tiers)
    }

    /// The readings that remain plausible, each with its share of the samples to fit on. That is zero for a kind of
    /// content that is only checked on. `contents` are those that the inputs may hold, with their usual shares.
    pub fn readings(&self, contents: &[(Content, f64)]) -> TractResult<Vec<(Reading, f64)>> {
        let tiers = self.tiers(contents[0].0)?;
        let respond =
            |content: Content, scaling: &Option<Scaling>| self.graph.response(&self.samples(content, scaling)?);
        if contents[0].0.is_text() && tiers[0].len() == 1 {
            return Ok(share_out(
                contents.iter().map(|&(content, share)| (Reading { content, scaling: tiers[0][0].clone() }, share)),
            ));
        }
        for tier in &tiers {
            // Text moves a model's outputs whatever it says.
            let tried = if contents[0].0.is_text() { &contents[..1] } else { contents };
            let middle = (tier.len() - 1) / 2;
            let responses: Vec<Response> =
                tried.iter().map(|content| respond(content.0, &tier[middle])).collect::<TractResult<_>>()?;
            let alive: Vec<&Response> = responses.iter().filter(|response| !response.is_dead()).collect();
            if alive.is_empty() {
                continue;
            }
            let liveliness = |at: usize| {
                responses.get(at).map_or(1.0, |response| {
                    if response.is_dead() { 0.0 } else { response.liveliness(&alive).max(1e-3) }
                })
            };
            let share = |at: usize| contents[at].1 * liveliness(at).powi(4);
            let main = (0..tried.len()).rev().max_by(|&a, &b| share(a).total_cmp(&share(b))).unwrap_or(0);

            let (mut scalings, mut gentlest): (Vec<&Option<Scaling>>, _) = (vec![], None);
            for (at, scaling) in tier.iter().enumerate() {
                let response = if at == middle { responses[main].clone() } else { respond(contents[main].0, scaling)? };
                let faint = at < middle && response.liveliness(&[&responses[main]]) < DEAD_BESIDE;
                if !response.is_dead() && !faint && response.depth <= ABSURD * *gentlest.get_or_insert(response.depth) {
                    scalings.push(scaling);
                }
            }
            let Some(&central) = scalings.get(scalings.len() / 2) else { continue };
            let each = share(main) / scalings.len() as f64;
            let by_scaling =
                scalings.iter().map(|&scaling| (Reading { content: contents[main].0, scaling: scaling.clone() }, each));
            let others = (0..contents.len()).filter(|&at| at != main && liveliness(at) >= DEAD_BESIDE);
            return Ok(share_out(
                by_scaling
                    .chain(others.map(|at| (Reading { content: contents[at].0, scaling: central.clone() }, share(at)))),
            ));
        }
        Ok(vec![])
    }

    /// What is wrong with these real samples, if they are on a scale that the model cannot have been trained on.
    pub fn objection(
        &self,
        real: &[Sample],
        readings: &dyn Fn() -> TractResult<Vec<(Reading, f64)>>,
    ) -> TractResult<Option<String>> {
        rule_if_some!(input = self.generator.scaled());
        rule_if_some!(
            arrival = self
                .graph
                .arrival(input, real)?
                .filter(|arrival| arrival.given[1] > 0.0 && arrival.strain() > WRONG_DRIVE.ln())
        );
        let mut nearest: Option<(f64, Reading)> = None;
        for (reading, _) in readings().unwrap_or_default() {
            rule_if_some!(plausible = self.arrival(reading.content, &reading.scaling)?);
            let factor = plausible.drive / arrival.drive;
            if nearest.as_ref().is_none_or(|nearest| factor.ln().abs() < nearest.0.ln().abs()) {
                nearest = Some((factor, reading));
            }
        }
        rule_if_some!(
            (factor, reading) =
                nearest.filter(|nearest| nearest.0.is_normal() && nearest.0.ln().abs() > WRONG_DRIVE.ln())
        );

        // A model that normalizes its first layer takes any scale.
        let (mut rescaled, values) = (real[0].clone(), real[0].inputs[input].cast_to::<f32>()?.into_owned());
        let (low, high) =
            floats(&values)?.iter().fold((f32::MAX, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
        let scaled: Vec<f32> = floats(&values)?.iter().map(|value| value * factor as f32).collect();
        rescaled.inputs[input] = Tensor::from_shape(values.shape(), &scaled)?
            .cast_to_dt(real[0].inputs[input].datum_type())?
            .into_owned()
            .into();
        let response = self.graph.response(&[real[0].clone(), rescaled])?;
        rule_if!(
            response.spreads.iter().zip(&response.sizes).any(|(spread, size)| spread.is_nan() || *spread >= 0.3 * size)
        );
        let (name, usual) =
            (&self.graph.interface.inputs[input].name, reading.scaling.map(|scaling| scaling.name).unwrap_or_default());
        Ok(Some(format!(
            "in {}, input {name:?} runs from {low} to {high}, and the model responds as one that takes values {usual}",
            real[0].name
        )))
    }
}

/// Makes the shares sum to 1. Those that are too small to teach anything become zero.
fn share_out(readings: impl Iterator<Item = (Reading, f64)>) -> Vec<(Reading, f64)> {
    let mut readings: Vec<(Reading, f64)> = readings.collect();
    for least in [0.0, 0.03] {
        readings.iter_mut().filter(|reading| reading.1 < least).for_each(|reading| reading.1 = 0.0);
        let total: f64 = readings.iter().map(|reading| reading.1).sum();
        readings.iter_mut().for_each(|reading| reading.1 /= total);
    }
    readings
}
