//! Standard ONNX ops that tract lacks, gets wrong or runs slowly.
//!
//! Each is a plain function of tensors, which takes its sizes from the tensors that it is given. One tract op,
//! [`Standard`], holds any of them.

mod boxes;
mod indexing;
mod linear_attention;
mod matrices;
mod ngrams;
mod pool;
mod quantize;
mod random;
mod reduce;
mod resize;
mod sample;
mod select;
mod softmax;
mod taps;
mod tensors;

pub use indexing::Merge;
pub use ngrams::Ngrams;
pub use pool::{Divisor, Padding, Window};
pub use random::Random;
pub use reduce::Reduction;
pub use resize::{Coordinates, Interpolation, Resize, Rounding, Target};
pub use sample::{Border, GridSample, RoiAlign, Sampling};

use matrices::einsum;
use serde::{Deserialize, Serialize};
use tensors::widened;
use tract_core::internal::*;

/// What a [`Standard`] op computes. Its inputs are those of the ONNX op of that name, unless a comment lists them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Function {
    AveragePool {
        windows: Vec<Window>,
        divisor: Divisor,
    },
    BitCast,
    /// The columns, and the image's size.
    Col2Im {
        windows: Vec<Window>,
    },
    Cumulative {
        product: bool,
        exclusive: bool,
        reverse: bool,
    },
    /// The image, the offsets and perhaps the mask of a `DeformConv`. Gives what its weights multiply.
    DeformedColumns {
        windows: Vec<Window>,
    },
    Det,
    /// The scale and the zero point of a `DynamicQuantizeLinear`.
    DynamicRange,
    /// With an equation in tract's form.
    Einsum(String),
    Expm1,
    GatherElements {
        axis: usize,
    },
    GatherNd {
        batch_dims: usize,
    },
    GridSample(GridSample),
    /// Query, key and value with their heads apart, and the state. Then the decay if `gated`, and beta if `delta`.
    LinearAttention {
        scale: f32,
        gated: bool,
        delta: bool,
    },
    Log1p,
    MaxPool {
        windows: Vec<Window>,
        column_major: bool,
    },
    MaxRoiPool {
        bins: [usize; 2],
        scale: f32,
    },
    MelWeightMatrix,
    Ngrams(Ngrams),
    NonMaxSuppression {
        centred: bool,
    },
    /// The values, and scales and zero points of their rank.
    Quantize,
    /// The shape.
    Random(Random),
    Reduce {
        axes: Vec<usize>,
        reduction: Reduction,
    },
    Resize(Resize),
    ReverseSequence {
        time_first: bool,
    },
    RoiAlign(RoiAlign),
    ScatterElements {
        axis: usize,
        merge: Merge,
    },
    ScatterNd {
        merge: Merge,
    },
    /// Over neighbouring axes, from the first to the last.
    Softmax {
        axes: [usize; 2],
        log: bool,
    },
    TensorScatter {
        axis: usize,
        circular: bool,
    },
    TopK {
        axis: usize,
        largest: bool,
    },
    Trilu {
        upper: bool,
    },
    Unique {
        axis: usize,
        sorted: bool,
    },
}

impl Function {
    /// `kind` is the type of the first output.
    fn run(&self, inputs: TVec<TValue>, kind: DatumType) -> TractResult<TVec<Tensor>> {
        let input = |index: usize| inputs.get(index).map(|x| &**x).context("an input is missing");
        let (x, optional) = (input(0)?, |index: usize| input(index).ok());
        let owned = |mut inputs: TVec<TValue>| (inputs.remove(0).into_tensor(), inputs);
        Ok(tvec!(match self {
            Function::AveragePool { windows, divisor } => pool::average(x, windows, *divisor)?,
            Function::BitCast => tensors::bit_cast(x, kind)?,
            Function::Col2Im { windows } => pool::col2im(x, input(1)?, windows)?,
            &Function::Cumulative { product, exclusive, reverse } => {
                reduce::cumulative(x, input(1)?, product, exclusive, reverse)?
            }
            Function::DeformedColumns { windows } => sample::deformed_columns(x, input(1)?, optional(2), windows)?,
            Function::Det => matrices::determinants(x)?,
            Function::DynamicRange => return quantize::dynamic_range(x),
            Function::Einsum(axes) => widened!(kind, einsum(&axes.parse()?, &inputs))?,
            Function::Expm1 => tensors::map(x, f64::exp_m1)?,
            Function::GatherElements { axis } => indexing::gather_elements(x, input(1)?, *axis)?,
            Function::GatherNd { batch_dims } => indexing::gather_nd(x, input(1)?, *batch_dims)?,
            Function::GridSample(op) => op.run(x, input(1)?)?,
            &Function::LinearAttention { scale, gated, delta } => {
                let (decay, beta) = (optional(4).filter(|_| gated), optional(4 + usize::from(gated)).filter(|_| delta));
                return linear_attention::run([x, input(1)?, input(2)?], input(3)?, decay, beta, scale);
            }
            Function::Log1p => tensors::map(x, f64::ln_1p)?,
            Function::MaxPool { windows, column_major } => return pool::max(x, windows, *column_major),
            Function::MaxRoiPool { bins, scale } => boxes::max_roi_pool(x, input(1)?, *bins, *scale)?,
            Function::MelWeightMatrix => matrices::mel_weights([x, input(1)?, input(2)?, input(3)?, input(4)?])?,
            Function::Ngrams(op) => op.run(x)?,
            Function::NonMaxSuppression { centred } => {
                boxes::suppress(x, input(1)?, input(2)?, input(3)?, optional(4), *centred)?
            }
            Function::Quantize => quantize::quantize(x, input(1)?, input(2)?, kind)?,
            Function::Random(op) => op.run(x)?,
            Function::Reduce { axes, reduction } => reduce::reduce(x, axes, *reduction)?,
            Function::Resize(op) => op.run(x, input(1)?, optional(2).zip(optional(3)))?,
            Function::ReverseSequence { time_first } => indexing::reverse_sequence(x, input(1)?, *time_first)?,
            Function::RoiAlign(op) => op.run(x, input(1)?, input(2)?)?,
            Function::ScatterElements { axis, merge } => {
                let rows = indexing::element_rows(x.shape(), input(1)?, *axis)?;
                ensure!(input(1)?.shape() == input(2)?.shape(), "its indices and its updates differ in shape");
                let (x, rest) = owned(inputs);
                indexing::scatter(x, &rows, 1, &rest[1], *merge)?
            }
            Function::ScatterNd { merge } => {
                let (rows, width) = indexing::tuple_rows(x.shape(), input(1)?, 0)?;
                input(2)?;
                let (x, rest) = owned(inputs);
                indexing::scatter(x, &rows, width, &rest[1], *merge)?
            }
            Function::Softmax { axes, log } => softmax::softmax(owned(inputs).0, *axes, *log)?,
            Function::TensorScatter { axis, circular } => {
                let (rows, width) = indexing::cache_rows(x.shape(), input(1)?.shape(), optional(2), *axis, *circular)?;
                let (x, rest) = owned(inputs);
                indexing::scatter(x, &rows, width, &rest[0], Merge::Replace)?
            }
            Function::TopK { axis, largest } => return select::top(x, input(1)?, *axis, *largest),
            Function::Trilu { upper } => {
                let diagonal = tensors::scalar(input(1)?)?;
                matrices::triangle(owned(inputs).0, diagonal, *upper)?
            }
            Function::Unique { axis, sorted } => return select::unique(x, *axis, *sorted),
        }))
    }

    /// The axes that it works along, if it treats all the others alike. These can follow a change of layout.
    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        match self {
            Function::AveragePool { windows, .. } => Some(windows.iter_mut().map(|window| &mut window.axis).collect()),
            Function::Reduce { axes, .. } | Function::Resize(Resize { axes, .. }) => Some(axes.iter_mut().collect()),
            _ => None,
        }
    }
}

/// A [`Function`] as a node of a graph.
#[derive(Clone, Debug, PartialEq)]
pub struct Standard {
    pub function: Function,
    pub outputs: Vec<(DatumType, TVec<TDim>)>,
    /// Whether an output has a length that is known only once the op has run.
    pub finds_lengths: bool,
}

/// Makes an op that draws random numbers draw the same ones in every run. Leaves any other op as it is.
pub fn fix_seed(op: &mut dyn TypedOp) {
    if let Some(Standard { function: Function::Random(random), .. }) = op.downcast_mut() {
        random.fixed = true;
    }
}

impl Eq for Standard {}

impl Op for Standard {
    fn name(&self) -> StaticName {
        match &self.function {
            Function::Softmax { log: true, .. } => "LogSoftmax".into(),
            Function::Reduce { reduction: Reduction::Position { largest, .. }, .. } => {
                if *largest { "ArgMax" } else { "ArgMin" }.into()
            }
            other => format!("{other:?}").chars().take_while(char::is_ascii_alphanumeric).collect::<String>().into(),
        }
    }

    fn validation(&self) -> Validation {
        Validation::Rounding
    }

    fn mints_runtime_symbols(&self) -> bool {
        self.finds_lengths
    }

    op_as_typed_op!();
}

impl Standard {
    /// Functions compute in wider types, and their results are narrowed here.
    pub fn run(&self, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let results = self.function.run(inputs, self.outputs.first().context("it has no output")?.0)?;
        results.into_iter().zip(&self.outputs).map(|(y, (kind, _))| Ok(tensors::convert(y, *kind)?.into())).collect()
    }
}

impl EvalOp for Standard {
    /// Folding an op that finds a length would leave nothing to tell that length to the run.
    fn eval_out_of_plan(&self, inputs: TVec<TValue>) -> TractResult<Option<TVec<TValue>>> {
        let foldable = !self.finds_lengths && !matches!(self.function, Function::Random(_));
        foldable.then(|| self.run(inputs)).transpose()
    }

    fn eval(&self, _: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        self.run(inputs)
    }
}

impl TypedOp for Standard {
    as_op!();

    fn output_facts(&self, _: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(self.outputs.iter().map(|(kind, shape)| kind.fact(shape)).collect())
    }

    fn change_axes(
        &self,
        _: &TypedModel,
        _: &TypedNode,
        io: InOut,
        change: &AxisOp,
    ) -> TractResult<Option<AxisChangeConsequence>> {
        rule_if!(matches!(io, InOut::In(0) | InOut::Out(0)) && !matches!(change, AxisOp::Reshape(..)));
        let mut op = self.clone();
        rule_if_some!(axes = op.function.axes_mut());
        for axis in axes {
            rule_if_some!(moved = change.transform_axis(*axis));
            *axis = moved;
        }
        rule_if!(change.change_shape_array(&mut op.outputs[0].1, false).is_ok());
        Ok(Some(AxisChangeConsequence::substitute(op).wire_in(0, change).wire_out(0, change)))
    }

    fn set_symbols(
        &self,
        _: &TypedModel,
        node: &TypedNode,
        target: &mut TypedModel,
        mapping: &HashMap<OutletId, OutletId>,
        values: &HashMap<Symbol, TDim>,
    ) -> TractResult<TVec<OutletId>> {
        let mut op = self.clone();
        for dim in op.outputs.iter_mut().flat_map(|(_, shape)| shape) {
            *dim = dim.substitute_all(values)?;
        }
        target.wire_node(&node.name, op, &node.inputs.iter().map(|input| mapping[input]).collect::<TVec<_>>())
    }
}
