//! One direction of an RNN, GRU or LSTM layer, stepped through a batch of sequences.
//!
//! The products of the inputs with their weights are made beforehand, for all steps at once. What is
//! left for each step is a product with the hidden state, and the gates.

use crate::math::PRECISE;
use crate::simd::{Job, ROUNDER, Simd};
use crate::{Activation, Affine, Input, Kernel, Packed, Product, Team, multiply};
use std::f32::consts::LOG2_E;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    Rnn,
    /// Its gates are update, reset and candidate. With `linear_before_reset`, the reset gate scales
    /// the candidate's product. Without, it scales the state that goes into that product.
    Gru {
        linear_before_reset: bool,
    },
    /// Its gates are input, output, forget and candidate. If `coupled`, forget is one less input.
    Lstm {
        coupled: bool,
    },
}

impl Cell {
    pub fn gates(self) -> usize {
        match self {
            Cell::Rnn => 1,
            Cell::Gru { .. } => 3,
            Cell::Lstm { .. } => 4,
        }
    }

    /// The matrices that the state's weight is packed as: one, or one for each gate if they do not all multiply the same rows.
    pub fn matrices(self) -> usize {
        if self == (Cell::Gru { linear_before_reset: false }) { 3 } else { 1 }
    }
}

/// What a gate's sum goes through.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Sigmoid,
    /// `a * tanh(b * x)`.
    Tanh(f32, f32),
    /// `a * x + b`, kept within the range.
    Line(f32, f32, [f32; 2]),
    LeakyRelu(f32),
    ThresholdedRelu(f32),
    Elu(f32),
    Softsign,
    Softplus,
}

pub struct Layer<'a> {
    pub cell: Cell,
    pub reverse: bool,
    /// For the gates, for the candidate, and for an LSTM's cell on its way out. An RNN uses only the first.
    pub functions: [Function; 3],
    /// The largest magnitude of a gate's sum.
    pub clip: f32,
    /// The [`Cell::matrices`] of the state's weight, and what is added to their products.
    pub weights: &'a [Packed],
    pub bias: Option<&'a [f32]>,
    /// An LSTM's weights from its cell to its input, output and forget gates.
    pub peepholes: Option<&'a [f32]>,
}

/// Where one direction's rows lie in an array that it shares with the other.
#[derive(Clone, Copy)]
pub struct Strides {
    pub step: usize,
    pub sequence: usize,
}

pub struct Sequences<'a> {
    /// The steps that each sequence of the batch has.
    pub lengths: &'a [usize],
    /// The inputs' share of each gate's sum.
    pub inputs: (&'a [f32], Strides),
    /// The state after each step. Rows past a sequence's end are left as they are.
    pub outputs: (&'a mut [f32], Strides),
    /// A row for each sequence: the first states, and afterwards the last. Only an LSTM uses `cells`.
    pub hidden: &'a mut [f32],
    pub cells: &'a mut [f32],
}

/// Is shown each row that goes into a product, with the index of its matrix.
pub type Observer<'a> = &'a mut dyn FnMut(usize, &[f32]);

impl Layer<'_> {
    pub fn run(&self, team: &Team, mut batch: Sequences, mut observe: Option<Observer>) {
        assert!(self.weights.len() == self.cell.matrices());
        let (kernel, size): (Kernel, _) = (self.weights[0].kernel, self.weights[0].cols());
        let (count, width, apart) = (batch.lengths.len(), self.cell.gates() * size, self.weights.len() > 1);
        assert!(batch.hidden.len() == count * size && batch.cells.len() == count * size);
        let (mut sums, mut reset) = (vec![0.0; count * width], vec![0.0; count * size]);
        for step in 0..batch.lengths.iter().copied().max().unwrap_or(0) {
            for (index, weights) in self.weights.iter().enumerate() {
                if apart && index == 2 {
                    let (sums, reset) = (&mut *sums, &mut *reset);
                    kernel.run(Gates { layer: self, step, batch: &mut batch, sums, reset, finish: false });
                }
                let rows = if apart && index == 2 { &reset } else { &*batch.hidden };
                if let Some(observe) = &mut observe {
                    let active = rows.chunks(size).zip(batch.lengths).filter(|(_, len)| step < **len);
                    active.for_each(|(row, _)| observe(index, row));
                }
                let bias = self.bias.map(|bias| &bias[index * weights.rows()..][..weights.rows()]);
                let main = Affine { weights, factors: None, bias, activation: Activation::Identity };
                let product = Product { main, out_stride: width, out_offset: index * size, ..Product::plain(weights) };
                multiply(team, &Input::matrix(rows, size), &[product], &mut [&mut sums]);
            }
            kernel.run(Gates {
                layer: self,
                step,
                batch: &mut batch,
                sums: &mut sums,
                reset: &mut reset,
                finish: true,
            });
        }
    }

    /// Adds `more` to a gate's sums, and takes them through one of the functions.
    #[inline(always)]
    fn activate<S: Simd>(&self, s: S, function: usize, sums: &mut [f32], more: &[f32]) {
        let (low, high) = (s.splat(-self.clip), s.splat(self.clip));
        each!(s; sums, more => s.min(high, s.max(low, sums + more)));
        self.functions[function].apply(s, sums);
    }
}

/// Sets each value of the first slice to an expression, in which each slice's name stands for its vector.
macro_rules! each {
    ($s:ident; $out:ident $(, $input:ident)* => $value:expr) => {
        for at in (0..$out.len()).step_by(S::LANES) {
            let value = {
                #[allow(unused_variables, reason = "the old value may just be replaced")]
                let ($out, $($input,)*) = ($s.read($out, at), $($s.read($input, at),)*);
                $value
            };
            $s.write($out, at, value);
        }
    };
}
use each;

/// One step's work between its products.
struct Gates<'a, 'b> {
    layer: &'a Layer<'a>,
    step: usize,
    batch: &'a mut Sequences<'b>,
    sums: &'a mut [f32],
    /// The states times a GRU's reset gates.
    reset: &'a mut [f32],
    /// Whether the step's last product is done.
    finish: bool,
}

impl Job for Gates<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Gates { layer, step, batch, sums, reset, finish } = self;
        let size = layer.weights[0].cols();
        let width = layer.cell.gates() * size;
        for (sequence, &len) in batch.lengths.iter().enumerate() {
            if step >= len {
                continue;
            }
            let time = if layer.reverse { len - 1 - step } else { step };
            let start = |strides: Strides| time * strides.step + sequence * strides.sequence;
            let (x, sums) = (&batch.inputs.0[start(batch.inputs.1)..][..width], &mut sums[sequence * width..][..width]);
            let row = sequence * size..(sequence + 1) * size;
            let hidden = &mut batch.hidden[row.clone()];
            match layer.cell {
                Cell::Rnn => {
                    layer.activate(s, 0, sums, x);
                    hidden.copy_from_slice(sums);
                }
                Cell::Gru { linear_before_reset } => {
                    let (gates, candidate) = sums.split_at_mut(2 * size);
                    if linear_before_reset || !finish {
                        layer.activate(s, 0, gates, &x[..2 * size]);
                    }
                    let (update, gate) = gates.split_at(size);
                    if !finish {
                        let reset = &mut reset[row];
                        each!(s; reset, gate, hidden => gate * hidden);
                        continue;
                    }
                    if linear_before_reset {
                        each!(s; candidate, gate => candidate * gate);
                    }
                    layer.activate(s, 1, candidate, &x[2 * size..]);
                    each!(s; hidden, update, candidate => s.mul_add(update, hidden - candidate, candidate));
                }
                Cell::Lstm { coupled } => lstm(s, layer, coupled, sums, x, hidden, &mut batch.cells[row]),
            }
            let out = start(batch.outputs.1);
            batch.outputs.0[out..][..size].copy_from_slice(hidden);
        }
    }
}

#[inline(always)]
fn lstm<S: Simd>(
    s: S,
    layer: &Layer,
    coupled: bool,
    sums: &mut [f32],
    x: &[f32],
    hidden: &mut [f32],
    cell: &mut [f32],
) {
    let size = hidden.len();
    let ((input, rest), part) = (sums.split_at_mut(size), |gate: usize| gate * size..(gate + 1) * size);
    let (output, rest) = rest.split_at_mut(size);
    let (forget, candidate) = rest.split_at_mut(size);
    if let Some(peepholes) = layer.peepholes {
        let (to_input, to_forget) = (&peepholes[part(0)], &peepholes[part(2)]);
        each!(s; input, to_input, cell => s.mul_add(to_input, cell, input));
        each!(s; forget, to_forget, cell => s.mul_add(to_forget, cell, forget));
    }
    layer.activate(s, 0, input, &x[part(0)]);
    if coupled {
        each!(s; forget, input => s.splat(1.0) - input);
    } else {
        layer.activate(s, 0, forget, &x[part(2)]);
    }
    layer.activate(s, 1, candidate, &x[part(3)]);
    each!(s; cell, forget, input, candidate => s.mul_add(forget, cell, input * candidate));
    if let Some(peepholes) = layer.peepholes {
        let to_output = &peepholes[part(1)];
        each!(s; output, to_output, cell => s.mul_add(to_output, cell, output));
    }
    layer.activate(s, 0, output, &x[part(1)]);
    hidden.copy_from_slice(cell);
    layer.functions[2].apply(s, hidden);
    each!(s; hidden, output => hidden * output);
}

impl Function {
    /// NaN stays NaN.
    #[inline(always)]
    fn apply<S: Simd>(self, s: S, x: &mut [f32]) {
        let (zero, one, two) = (s.splat(0.0), s.splat(1.0), s.splat(2.0));
        match self {
            Function::Sigmoid => each!(s; x => one / (two + exp_m1(s, zero - x))),
            Function::Tanh(a, b) => each!(s; x => {
                let grown = exp_m1(s, x * s.splat(2.0 * b));
                s.splat(a) * (grown / (grown + two))
            }),
            Function::Line(a, b, [low, high]) => {
                each!(s; x => s.min(s.splat(high), s.max(s.splat(low), s.mul_add(x, s.splat(a), s.splat(b)))));
            }
            Function::LeakyRelu(a) => each!(s; x => s.mul_add(s.min(zero, x), s.splat(a), s.max(zero, x))),
            Function::Elu(a) => each!(s; x => s.mul_add(exp_m1(s, s.min(zero, x)), s.splat(a), s.max(zero, x))),
            Function::Softsign => each!(s; x => x / (one + s.max(zero - x, x))),
            Function::ThresholdedRelu(a) => x.iter_mut().for_each(|x| *x = if *x <= a { 0.0 } else { *x }),
            Function::Softplus => x.iter_mut().for_each(|x| *x = x.max(0.0) + (-x.abs()).exp().ln_1p()),
        }
    }
}

/// `e^x - 1`, with a relative error that stays small near zero, as `tanh` needs.
#[inline(always)]
fn exp_m1<S: Simd>(s: S, x: S::F) -> S::F {
    let x = s.min(s.splat(100.0), s.max(s.splat(-100.0), x * s.splat(LOG2_E)));
    // The sum has the nearest integer in its low bits, biased as a float's exponent is.
    let shift = s.splat(ROUNDER + 127.0);
    let (power, fraction) = (s.reinterpret(s.shift_left(s.bits(x + shift), 23)), x - ((x + shift) - shift));
    let mut series = s.splat(0.0);
    for &coefficient in PRECISE[1..].iter().rev() {
        series = (series + s.splat(coefficient)) * fraction;
    }
    s.mul_add(power, series, power - s.splat(1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Apply<'a>(Function, &'a mut [f32]);

    impl Job for Apply<'_> {
        type Output = ();

        #[inline(always)]
        fn run<S: Simd>(self, s: S) {
            self.0.apply(s, self.1);
        }
    }

    #[test]
    fn functions_keep_their_relative_precision_on_every_kernel() {
        let sizes = (-200..40).map(|power| 1.1f32.powi(power));
        let inputs: Vec<f32> = sizes.flat_map(|size| [size, -size]).chain([0.0, f32::NAN, 1e30]).collect();
        type Reference = fn(f64) -> f64;
        let cases: [(Function, Reference); 4] = [
            (Function::Sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
            (Function::Tanh(2.0, 0.5), |x| 2.0 * (0.5 * x).tanh()),
            (Function::Elu(0.5), |x| if x > 0.0 { x } else { 0.5 * x.exp_m1() }),
            (Function::Softsign, |x| x / (1.0 + x.abs())),
        ];
        for (kernel, (function, reference)) in Kernel::available().into_iter().flat_map(|k| cases.map(|case| (k, case)))
        {
            let mut outputs = inputs.clone();
            kernel.run(Apply(function, &mut outputs));
            for (&x, &y) in inputs.iter().zip(&outputs) {
                let expected = reference(x.into());
                let close = (f64::from(y) - expected).abs() <= 5e-6 * expected.abs();
                assert!(close || (x.is_nan() && y.is_nan()), "{function:?} of {x} on {kernel} is {y}, not {expected}");
            }
        }
    }
}
