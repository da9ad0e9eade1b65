//! RNN, GRU and LSTM layers.

use super::{floats, floats_mut, op, with_team};
use crate::weight::{Arithmetic, Values, Weight};
use serde::{Deserialize, Serialize};
use tract_core::internal::*;
use tract_quant_kernels::FloatMatrix;
use tract_quant_kernels::recurrent::{Cell, Function, Layer, Sequences, Strides};

/// What ONNX's attributes say of a layer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    #[serde(with = "CellFields")]
    pub cell: Cell,
    pub hidden: usize,
    /// For each direction, whether it runs backwards.
    pub reverse: Vec<bool>,
    /// Those of one direction, then those of the next. Each function takes the alpha and beta that it needs in turn.
    pub activations: Vec<String>,
    pub alphas: Vec<f32>,
    pub betas: Vec<f32>,
    pub clip: Option<f32>,
    /// The op's inputs after the first.
    pub operands: Vec<Operand>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Cell")]
enum CellFields {
    Rnn,
    Gru { linear_before_reset: bool },
    Lstm { coupled: bool },
}

/// An optional input. Each has the direction as its first axis, but for the lengths.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Operand {
    /// The state's weight, if it is not a site.
    Weight,
    /// What is added to the products of the state.
    Bias,
    Lengths,
    Hidden,
    Cells,
    Peepholes,
}

impl Spec {
    pub fn op_type(&self) -> &'static str {
        match self.cell {
            Cell::Rnn => "RNN",
            Cell::Gru { .. } => "GRU",
            Cell::Lstm { .. } => "LSTM",
        }
    }

    /// The length of a step's inputs: every gate of every direction.
    pub fn width(&self) -> usize {
        self.reverse.len() * self.cell.gates() * self.hidden
    }

    /// The groups of rows of the state's weight.
    pub fn groups(&self) -> usize {
        self.reverse.len() * self.cell.matrices()
    }

    fn functions(&self) -> TractResult<Vec<[Function; 3]>> {
        let usual: &[&str] = match self.cell {
            Cell::Rnn => &["Tanh"],
            Cell::Gru { .. } => &["Sigmoid", "Tanh"],
            Cell::Lstm { .. } => &["Sigmoid", "Tanh", "Tanh"],
        };
        let count = usual.len() * self.reverse.len();
        let names: Vec<&str> = match self.activations.is_empty() {
            true => usual.repeat(self.reverse.len()),
            false => self.activations.iter().map(String::as_str).collect(),
        };
        ensure!(names.len() >= count, "it lists {} activations, and needs {count}", names.len());
        let (mut alphas, mut betas) = (self.alphas.iter().copied(), self.betas.iter().copied());
        let function = |name: &&str| {
            let mut alpha = |default| alphas.next().unwrap_or(default);
            let mut beta = |default| betas.next().unwrap_or(default);
            Ok(match &*name.to_ascii_lowercase() {
                "sigmoid" => Function::Sigmoid,
                "tanh" => Function::Tanh(1.0, 1.0),
                "scaledtanh" => Function::Tanh(alpha(1.0), beta(1.0)),
                "relu" => Function::Line(1.0, 0.0, [0.0, f32::INFINITY]),
                "affine" => Function::Line(alpha(1.0), beta(0.0), [f32::NEG_INFINITY, f32::INFINITY]),
                "hardsigmoid" => Function::Line(alpha(0.2), beta(0.5), [0.0, 1.0]),
                "leakyrelu" => Function::LeakyRelu(alpha(0.01)),
                "thresholdedrelu" => Function::ThresholdedRelu(alpha(1.0)),
                "elu" => Function::Elu(alpha(1.0)),
                "softsign" => Function::Softsign,
                "softplus" => Function::Softplus,
                _ => bail!("the activation {name:?} is unknown"),
            })
        };
        let all: Vec<Function> = names[..count].iter().map(function).collect::<TractResult<_>>()?;
        Ok(all.chunks(usual.len()).map(|own| std::array::from_fn(|index| own[index % own.len()])).collect())
    }
}

/// The steps of a layer, from the products of its inputs: `[steps, batch, directions * gates * hidden]`.
///
/// It gives every step's state as `[steps, directions, batch, hidden]`, then the last states and the last cells.
#[derive(Clone, Debug, PartialEq)]
pub struct Recurrent {
    pub spec: Spec,
    /// `[directions * gates * hidden, hidden]`. Calibration adds no bias to it.
    pub weight: Option<Arc<Weight>>,
    pub arithmetic: Arithmetic,
    functions: Vec<[Function; 3]>,
}

impl Recurrent {
    pub fn new(spec: Spec, weight: Option<Arc<Weight>>) -> TractResult<Recurrent> {
        ensure!(
            (1..1 << 24).contains(&spec.hidden) && (1..=2).contains(&spec.reverse.len()),
            "it has a hidden size of {} in {} directions",
            spec.hidden,
            spec.reverse.len()
        );
        ensure!(spec.clip.is_none_or(|clip| clip > 0.0), "its clip is not above 0");
        ensure!(weight.is_some() != spec.operands.contains(&Operand::Weight), "it needs one weight for its state");
        if let Some(weight) = &weight {
            let (found, expected) = ([weight.rows(), weight.cols()], [spec.width(), spec.hidden]);
            ensure!(
                found == expected && weight.groups == spec.groups(),
                "its state's weight is {found:?}, not {expected:?}"
            );
        }
        Ok(Recurrent { functions: spec.functions()?, spec, weight, arithmetic: Arithmetic::default() })
    }

    /// For each group of the weight's rows, the `[n, hidden]` rows that it multiplies in a run on `inputs`.
    #[cfg(feature = "quantize")]
    pub fn multiplied_rows(&self, inputs: &[TValue]) -> TractResult<Vec<Tensor>> {
        let mut groups = vec![vec![]; self.spec.groups()];
        self.run(inputs, Some(&mut groups))?;
        groups.iter().map(|rows| Tensor::from_shape(&[rows.len() / self.spec.hidden, self.spec.hidden], rows)).collect()
    }

    fn operand<'a>(&self, inputs: &'a [TValue], operand: Operand, shape: &[usize]) -> TractResult<Option<&'a Tensor>> {
        rule_if_some!(position = self.spec.operands.iter().position(|&given| given == operand));
        let found = inputs[position + 1].shape();
        ensure!(found == shape, "its {operand:?} input has shape {found:?}, and must have {shape:?}");
        Ok(Some(&inputs[position + 1]))
    }

    fn run(&self, inputs: &[TValue], mut rows: Option<&mut [Vec<f32>]>) -> TractResult<TVec<TValue>> {
        let Spec { cell, hidden: size, ref reverse, clip, .. } = self.spec;
        let (directions, gates) = (reverse.len(), cell.gates() * size);
        let &[steps, batch, width] = inputs[0].shape() else { bail!("its input needs three axes") };
        ensure!(
            width == self.spec.width(),
            "its weights give {width} values a step, and it needs {}",
            self.spec.width()
        );
        let slice = |operand, shape: &[usize]| self.operand(inputs, operand, shape)?.map(floats).transpose();
        let (bias, peepholes) =
            (slice(Operand::Bias, &[directions, gates])?, slice(Operand::Peepholes, &[directions, 3 * size])?);
        let weight = match slice(Operand::Weight, &[directions, gates, size])? {
            Some(values) => Weight::new(0, self.spec.groups(), Values::Float(FloatMatrix::from_rows(values, size))),
            None => self.weight.clone().context("it has a weight")?,
        };
        let lengths = match self.operand(inputs, Operand::Lengths, &[batch])? {
            Some(lengths) => checked_lengths(lengths, steps)?,
            None => vec![steps; batch],
        };
        let state = |operand| {
            let shape = [directions, batch, size];
            self.operand(inputs, operand, &shape)?
                .map_or_else(|| Tensor::zero::<f32>(&shape), |given| Ok(given.clone()))
        };
        let (mut hidden, mut cells) = (state(Operand::Hidden)?, state(Operand::Cells)?);
        let mut all = Tensor::zero::<f32>(&[steps, directions, batch, size])?;
        let (packed, x, len) = (weight.packed(self.arithmetic), floats(&inputs[0])?, batch * size);
        for (direction, weights) in packed.chunks(cell.matrices()).enumerate() {
            let layer = Layer {
                cell,
                reverse: reverse[direction],
                functions: self.functions[direction],
                clip: clip.unwrap_or(f32::INFINITY),
                weights,
                bias: bias.map(|bias| &bias[direction * gates..][..gates]),
                peepholes: peepholes.map(|peepholes| &peepholes[direction * 3 * size..][..3 * size]),
            };
            let [hidden, cells] =
                [&mut hidden, &mut cells].map(|state| &mut floats_mut(state)[direction * len..][..len]);
            // An empty sequence has no last state. ONNX Runtime gives zeros for it.
            for sequence in (0..batch).filter(|&sequence| lengths[sequence] == 0) {
                [&mut *hidden, &mut *cells].into_iter().for_each(|state| state[sequence * size..][..size].fill(0.0));
            }
            let sequences = Sequences {
                lengths: &lengths,
                inputs: (
                    x.get(direction * gates..).unwrap_or_default(),
                    Strides { step: batch * width, sequence: width },
                ),
                outputs: (
                    floats_mut(&mut all).get_mut(direction * len..).unwrap_or_default(),
                    Strides { step: directions * len, sequence: size },
                ),
                hidden,
                cells,
            };
            let mut record = rows.as_deref_mut().map(|rows| {
                move |matrix: usize, row: &[f32]| rows[direction * cell.matrices() + matrix].extend_from_slice(row)
            });
            with_team(|team| layer.run(team, sequences, record.as_mut().map(|record| record as _)));
        }
        Ok(tvec!(all.into(), hidden.into(), cells.into()))
    }
}

fn checked_lengths(lengths: &Tensor, steps: usize) -> TractResult<Vec<usize>> {
    let checked = |&len: &i64| {
        usize::try_from(len)
            .ok()
            .filter(|&len| len <= steps)
            .with_context(|| format!("a sequence of {steps} steps cannot have length {len}"))
    };
    lengths.cast_to::<i64>()?.try_as_plain_ram()?.as_slice()?.iter().map(checked).collect()
}

op!(Recurrent, |op| op.spec.op_type());

impl EvalOp for Recurrent {
    // Folding it into a constant would hide the site from calibration.
    not_out_of_plan!();

    fn eval(&self, _: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        self.run(&inputs, None)
    }
}

impl TypedOp for Recurrent {
    as_op!();

    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        ensure!(inputs.len() == 1 + self.spec.operands.len(), "it has the wrong number of inputs");
        let [steps, batch, _] = &inputs[0].shape[..] else { bail!("its input needs three axes") };
        let (directions, size) = (self.spec.reverse.len().to_dim(), self.spec.hidden.to_dim());
        let state = f32::fact([directions.clone(), batch.clone(), size.clone()]);
        Ok(tvec!(f32::fact([steps.clone(), directions, batch.clone(), size]), state.clone(), state))
    }

    fn cost(&self, inputs: &[&TypedFact]) -> TractResult<TVec<(Cost, TDim)>> {
        Ok(tvec!((Cost::FMA(f32::datum_type()), inputs[0].shape.volume() * self.spec.hidden)))
    }

    /// Packs a quantized weight, and lets go of its blocks.
    fn codegen(&self, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
        rule_if_some!(weight = self.weight.as_ref().filter(|weight| matches!(weight.values, Values::Blocks(_))));
        let op =
            Recurrent { weight: Some(weight.with(Values::Packed(weight.packed(self.arithmetic)))), ..self.clone() };
        TypedModelPatch::replace_single_op(model, node, &node.inputs, op).map(Some)
    }
}
