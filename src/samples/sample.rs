//! The inputs of one run, checked against what the model takes.

use super::shuffle;
use crate::interface::{Input, Interface};
use crate::ops::conditions::bind;
use tract_core::internal::*;

/// The inputs of one run.
#[derive(Clone, Debug)]
pub struct Sample {
    /// Where it came from, for error messages.
    pub name: String,
    pub inputs: TVec<TValue>,
}

impl Sample {
    /// Converts `inputs` to the types that the model takes, and checks their shapes.
    pub(crate) fn new(name: String, inputs: &[TValue], interface: &Interface) -> TractResult<Sample> {
        ensure!(
            inputs.len() == interface.inputs.len(),
            "{name} has {} inputs, and the model takes {}",
            inputs.len(),
            interface.inputs.len()
        );
        let converted = |(array, input): (&TValue, &Input)| {
            convert(array, input).with_context(|| format!("{name}: input {:?}", input.name))
        };
        let inputs = inputs.iter().zip(&interface.inputs).map(converted).collect::<TractResult<_>>()?;
        let sample = Sample { name, inputs };
        // One name may stand for two sizes. The run says so if they do not fit together.
        for (input, tensor) in interface.inputs.iter().zip(&sample.inputs) {
            let fits = |(dim, &size): (&TDim, &usize)| dim.to_usize().ok().is_none_or(|dim| dim == size);
            ensure!(
                input.fact.rank() == tensor.rank() && input.fact.shape.iter().zip(tensor.shape()).all(fits),
                "{}: input {:?} has shape {:?}, but the model expects {}",
                sample.name,
                input.name,
                tensor.shape(),
                expected(input)
            );
        }
        Ok(sample)
    }

    /// The sizes that this sample gives to the symbolic dimensions.
    pub(crate) fn symbols(&self, interface: &Interface) -> SymbolValues {
        let inputs = interface.inputs.iter().zip(&self.inputs);
        bind(inputs.flat_map(|(input, tensor)| input.fact.shape.iter().zip(tensor.shape().iter().copied())))
    }

    /// Cuts a batch into at most `parts` samples, if the model takes batches of any size.
    pub(crate) fn split(self, interface: &Interface, parts: usize) -> TractResult<Vec<Sample>> {
        let batch = interface
            .inputs
            .first()
            .and_then(|input| input.fact.shape.first())
            .filter(|dim| matches!(dim, TDim::Sym(_)));
        if !interface.inputs.iter().all(|input| input.fact.rank() > 1 && input.fact.shape.first() == batch)
            || batch.is_none()
        {
            return Ok(vec![self]);
        }
        let rows = self.inputs[0].shape()[0];
        let run = rows.div_ceil(parts).max(1);
        let part = |first: usize| {
            let inputs = self.inputs.iter().map(|input| Ok(input.slice(0, first, rows.min(first + run))?.into()));
            Ok(Sample { name: self.name.clone(), inputs: inputs.collect::<TractResult<_>>()? })
        };
        let mut parts: Vec<Sample> = (0..rows).step_by(run).map(part).collect::<TractResult<_>>()?;
        shuffle(&mut parts);
        Ok(parts)
    }

    /// Runs the sample. An error, or a panic in tract, names it.
    pub(crate) fn run(&self, state: &mut TypedSimpleState) -> TractResult<TVec<TValue>> {
        crate::graph::guard(|| state.run(self.inputs.clone()))
            .with_context(|| format!("cannot run the model on {}", self.name))
    }
}

fn brackets(dims: &[TDim]) -> String {
    format!("[{}]", dims.iter().map(TDim::to_string).collect::<Vec<_>>().join(", "))
}

pub fn expected(input: &Input) -> String {
    format!("{} {}", format!("{:?}", input.fact.datum_type).to_lowercase(), brackets(&input.fact.shape))
}

/// Floats may be rounded to the input's type. Integers must survive exactly.
fn convert(array: &TValue, input: &Input) -> TractResult<TValue> {
    let (from, to) = (array.datum_type(), input.fact.datum_type);
    if from == to {
        return Ok(array.clone());
    }
    let converted = array.cast_to_dt(to)?.into_owned();
    ensure!(
        to.is_float() || converted.cast_to::<f64>()? == array.cast_to::<f64>()?,
        "its {from:?} values do not fit {}",
        expected(input)
    );
    Ok(converted.into())
}
