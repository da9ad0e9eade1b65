//! Matrix products and convolutions with constant weights, and whatever is fused into them.

use super::{Norm, floats, floats_mut, op, output, pixels, window, with_team};
use crate::weight::{Arithmetic, Values, Weight};
use tract_core::internal::*;
use tract_core::ops::cnn::PoolSpec;
use tract_quant_kernels::{Activation, Affine, Input, Packed, Product, Window, multiply};

/// Products over the last axis of its first input, one for each output.
///
/// With a `geometry` it is a convolution, and the input is channels-last. The other inputs are the
/// residuals of the branches that have one.
#[derive(Clone, Debug, PartialEq)]
pub struct Linear {
    pub geometry: Option<PoolSpec>,
    /// What the input goes through first.
    pub norm: Option<Norm>,
    pub branches: Vec<Branch>,
    pub arithmetic: Arithmetic,
}

/// `main * gate + residual`, then ReLU if `rectify`.
#[derive(Clone, Debug, PartialEq)]
pub struct Branch {
    pub main: Projection,
    pub gate: Option<Projection>,
    pub residual: bool,
    pub rectify: bool,
}

/// `activation(x · weightᵀ * factors + bias)`.
#[derive(Clone, PartialEq)]
pub struct Projection {
    pub weight: Arc<Weight>,
    pub factors: Option<Arc<[f32]>>,
    pub bias: Option<Arc<[f32]>>,
    pub activation: Activation,
}

impl std::fmt::Debug for Projection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}{} {:?}", self.weight, if self.bias.is_some() { " + bias" } else { "" }, self.activation)
    }
}

impl Projection {
    pub fn add_bias(&mut self, more: impl Iterator<Item = f32>) {
        let old = |row: usize| self.bias.as_ref().map_or(0.0, |bias| bias[row]);
        self.bias = Some(more.enumerate().map(|(row, more)| old(row) + more).collect());
    }

    /// Adds to the product itself, before its factors.
    pub fn correct(&mut self, shifts: &[f32]) {
        let factors = self.factors.clone();
        self.add_bias(
            shifts.iter().enumerate().map(|(row, shift)| shift * factors.as_ref().map_or(1.0, |factors| factors[row])),
        );
    }

    pub fn multiply(&mut self, more: Vec<f32>) {
        let times = |values: &Arc<[f32]>| values.iter().zip(&more).map(|(value, factor)| value * factor).collect();
        self.bias = self.bias.as_ref().map(times);
        self.factors = Some(self.factors.as_ref().map(times).unwrap_or_else(|| more.into()));
    }

    fn affine<'a>(&'a self, packed: &'a [Packed], group: usize) -> Affine<'a> {
        let weights = &packed[group];
        let [factors, bias] = [&self.factors, &self.bias]
            .map(|values| values.as_ref().map(|values| &values[group * weights.rows()..][..weights.rows()]));
        Affine { weights, factors, bias, activation: self.activation }
    }
}

impl Branch {
    pub fn projections(&self) -> impl Iterator<Item = &Projection> {
        std::iter::once(&self.main).chain(&self.gate)
    }
}

impl Linear {
    pub fn new(weight: Arc<Weight>, geometry: Option<PoolSpec>) -> Linear {
        let main = Projection { weight, factors: None, bias: None, activation: Activation::Identity };
        let branches = vec![Branch { main, gate: None, residual: false, rectify: false }];
        Linear { geometry, norm: None, branches, arithmetic: Arithmetic::default() }
    }

    pub fn projections(&self) -> impl Iterator<Item = &Projection> {
        self.branches.iter().flat_map(Branch::projections)
    }

    pub fn projections_mut(&mut self) -> impl Iterator<Item = &mut Projection> {
        self.branches.iter_mut().flat_map(|branch| std::iter::once(&mut branch.main).chain(&mut branch.gate))
    }

    pub fn groups(&self) -> usize {
        self.branches[0].main.weight.groups
    }

    /// The length of the input's last axis.
    pub fn channels(&self) -> usize {
        self.geometry.as_ref().map_or(self.branches[0].main.weight.cols(), |spec| spec.input_channels)
    }

    /// The shape of the outputs, less their last axis.
    pub fn row_shape<D: DimLike>(&self, shape: &[D]) -> TractResult<TVec<D>> {
        let (channels, rows) = shape.split_last().context("a product needs an input with at least one axis")?;
        ensure!(
            channels.to_usize().ok().is_none_or(|channels| channels == self.channels()),
            "the input has {channels} channels, and the weight takes {}",
            self.channels()
        );
        self.geometry.as_ref().map_or(Ok(rows.into()), |spec| pixels(spec, shape))
    }

    /// The rows that `group` of the weights multiplies.
    pub fn input<'a>(&'a self, x: &'a Tensor, group: usize) -> TractResult<Input<'a>> {
        let window = self.geometry.as_ref().map_or(Ok(Window::POINT), |spec| window(spec, x.shape()))?;
        let (channels, used) = (self.channels(), self.channels() / self.groups());
        Ok(Input {
            values: floats(x)?,
            channels,
            used: group * used..(group + 1) * used,
            window,
            norm: self.norm.as_ref().map(Norm::on_slices),
        })
    }
}

op!(Linear, |op| if op.geometry.is_some() { "QuantConv" } else { "QuantMatMul" });

impl EvalOp for Linear {
    // Folding it into a constant would hide the site from calibration.
    not_out_of_plan!();

    fn eval(&self, _: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let mut inputs = inputs.into_iter();
        let x = inputs.next().context("a product has an input")?;
        let rows = self.row_shape(x.shape())?;
        // A residual that nothing else needs becomes the output, which halves the memory that the store touches.
        let start = |branch: &Branch| {
            let shape: TVec<usize> = rows.iter().copied().chain([branch.main.weight.rows()]).collect();
            let Some(residual) = branch.residual.then(|| inputs.next()).flatten() else { return output(&shape) };
            ensure!(residual.shape() == &*shape, "cannot add shapes {:?} and {shape:?}", residual.shape());
            Ok(residual.into_tensor())
        };
        let mut outputs: TVec<Tensor> = self.branches.iter().map(start).collect::<TractResult<_>>()?;
        let packed: TVec<_> = self.projections().map(|projection| projection.weight.packed(self.arithmetic)).collect();
        for group in 0..self.groups() {
            let (mut packed, mut products) = (packed.iter(), TVec::new());
            for &Branch { ref main, ref gate, residual, rectify } in &self.branches {
                let mut affine = |projection| Projection::affine(projection, packed.next().expect("one each"), group);
                let (out_stride, main, gate) = (main.weight.rows(), affine(main), gate.as_ref().map(affine));
                products.push(Product {
                    main,
                    gate,
                    residual,
                    rectify,
                    out_stride,
                    out_offset: group * main.weights.rows(),
                });
            }
            let (input, mut outputs) =
                (self.input(&x, group)?, outputs.iter_mut().map(floats_mut).collect::<TVec<_>>());
            with_team(|team| multiply(team, &input, &products, &mut outputs));
        }
        Ok(outputs.into_iter().map(TValue::from).collect())
    }
}

impl TypedOp for Linear {
    as_op!();

    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        ensure!(
            inputs[0].datum_type == f32::datum_type(),
            "a float weight meets an input of {:?}",
            inputs[0].datum_type
        );
        let rows = self.row_shape(&inputs[0].shape)?;
        let shape =
            |branch: &Branch| rows.iter().cloned().chain([branch.main.weight.rows().to_dim()]).collect::<TVec<_>>();
        Ok(self.branches.iter().map(|branch| f32::fact(shape(branch))).collect())
    }

    fn cost(&self, inputs: &[&TypedFact]) -> TractResult<TVec<(Cost, TDim)>> {
        let weights: usize = self.projections().map(|p| p.weight.rows() * p.weight.cols()).sum();
        Ok(tvec!((Cost::FMA(f32::datum_type()), self.row_shape(&inputs[0].shape)?.iter().product::<TDim>() * weights)))
    }

    /// Packs quantized weights, and lets go of their blocks.
    fn codegen(&self, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
        rule_if!(self.projections().any(|projection| matches!(projection.weight.values, Values::Blocks(_))));
        let mut op = self.clone();
        for Projection { weight, .. } in op.projections_mut().filter(|p| matches!(p.weight.values, Values::Blocks(_))) {
            *weight = weight.with(Values::Packed(weight.packed(self.arithmetic)));
        }
        TypedModelPatch::replace_single_op(model, node, &node.inputs, op).map(Some)
    }
}
