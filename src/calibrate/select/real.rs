//! The user's samples, less those that would do harm.

use super::basket::{Basket, CHECK, REAL, rows};
use super::generated::Maker;
use super::{Likeness, Selection};
use crate::calibrate::graph::CalibrationGraph;
use crate::evaluate::Measures;
use crate::interface::Input;
use crate::ops::floats;
use crate::progress::Progress;
use crate::samples::{Origin, Sample, Samples};
use std::collections::HashSet;
use std::hash::BuildHasher;
use tract_core::internal::*;

/// One in this many real samples is held out.
const HELD_OUT: usize = 8;
/// With fewer distinct rows than this, held-out samples say little about other inputs.
const FEW_ROWS: f64 = 64.0;

/// The first input with NaN in it, or with an infinity where there is no mask to hold one.
fn not_finite<'a>(graph: &'a CalibrationGraph, sample: &Sample) -> Option<&'a str> {
    let spoilt = |(input, tensor): &(&Input, &TValue)| {
        let bad = |value: &f32| value.is_nan() || (value.is_infinite() && input.role.is_data());
        tensor.datum_type().is_float()
            && tensor.cast_to::<f32>().is_ok_and(|tensor| floats(&tensor).is_ok_and(|values| values.iter().any(bad)))
    };
    graph.interface.inputs.iter().zip(&sample.inputs).find(spoilt).map(|(input, _)| &*input.name)
}

/// `None` if the samples are of no use, and then `notes` says why.
pub fn select_real(
    maker: &Maker,
    real: Samples,
    notes: &mut Vec<String>,
    progress: &dyn Progress,
) -> TractResult<Option<Selection>> {
    const INSTEAD: &str = "Generated inputs were used instead.";
    progress.stage("reading samples", 100);
    let (graph, space) = (maker.graph, maker.graph.memory.share());
    let effort = graph.effort().sqrt();
    let [mut fit, mut check] = [(REAL, false), (CHECK, true)]
        .map(|(budget, checking)| Basket::new(graph, budget.scaled(effort, effort.min(space)), checking));
    let (mut count, mut seen, mut spoilt) = (0, HashSet::new(), vec![]);
    let percent = |basket: &Basket| (100.0 * basket.filled().min(1.0)) as u64;
    'reading: for sample in real {
        for sample in sample?.split(&graph.interface, 256)? {
            if let Some(input) = not_finite(graph, &sample) {
                spoilt.push(format!("{} has NaN or infinity in input {input:?}", sample.name));
                continue;
            }
            if !graph.takes(&sample) {
                spoilt.push(format!(
                    "{} has sizes or settings that take another way through the graph than the first",
                    sample.name
                ));
                continue;
            }
            // A repeat teaches nothing, and would let the held-out samples be the fitted ones.
            if !seen
                .insert(seen.hasher().hash_one(sample.inputs.iter().map(|input| &**input).collect::<Vec<&Tensor>>()))
            {
                continue;
            }
            let before = percent(&fit);
            if count % HELD_OUT == 1 && check.filled() < 1.0 { &mut check } else { &mut fit }.push(sample)?;
            progress.advance(percent(&fit) - before);
            count += 1;
            if fit.filled() >= 1.0 && count > 1 {
                break 'reading;
            }
        }
    }
    match (spoilt.first(), count) {
        (None, _) => ensure!(count > 0, "there are no samples"),
        (Some(first), 0) => notes.push(format!("No sample could be used: {first}. {INSTEAD}")),
        (Some(first), _) => notes.push(format!("{} of the samples were left out: {first}.", spoilt.len())),
    }
    rule_if!(count > 0);

    let flat = |sample: &Sample| sample.inputs.iter().all(|input| input.len() < 2 || input.is_uniform());
    let varied: Vec<Sample> = fit.samples.iter().filter(|sample| !flat(sample)).cloned().collect();
    if !varied.is_empty()
        && let Some(objection) = maker.trial().objection(&varied[..varied.len().min(4)], &|| maker.readings(false))?
    {
        notes.push(format!("The samples look wrong for the model: {objection}. {INSTEAD}"));
        return Ok(None);
    }
    let held_out = if check.samples.is_empty() { fit.samples.clone() } else { check.samples };
    let mut checks = vec![graph.reference("real samples".into(), Origin::Real, Measures::CEILING, held_out)?];
    if !checks[0].shows_anything() {
        notes.push(format!("On the samples, the model's outputs are all empty, zero or not finite. {INSTEAD}"));
        return Ok(None);
    }
    if varied.len() < 4 || varied.iter().map(|sample| rows(graph, sample)).sum::<f64>() < FEW_ROWS {
        notes.push("There are few distinct samples, so the error on them says little about other inputs.".into());
        checks.extend(maker.generate(None).map(|generated| generated.checks).unwrap_or_default());
    }
    Ok(Some(Selection { likeness: Likeness::Close, effort: 1.0, space, fit: fit.samples, checks, notes: vec![] }))
}
