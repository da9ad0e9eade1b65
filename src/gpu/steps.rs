//! Each op that has a shader: what it keeps on the device, and the dispatches that compute it.
//!
//! The words of a dispatch follow the `Parameters` of its shader.

use super::Gpu;
use super::device::Shader;
use super::weights::{self, Uploaded};
use super::workspace::{Value, Workspace};
use crate::ops::{Attention, Cache, Combine, Concat, Linear, Lookup, Norm, Projection, Rotary, View};
use crate::weight::Weight;
use tract_core::internal::*;
use tract_core::ops::array::Slice;
use tract_core::ops::binary::TypedBinOp;
use tract_core::ops::math::{Add, Mul};
use tract_quant_kernels::{Activation, BLOCK};
use wgpu::Buffer;

/// Up to this many rows, each reads the weights for itself.
const FEW_ROWS: usize = 4;
/// The axes that a shader counts through, and the widest head that attention sums in registers.
const AXES: usize = 4;
const MAX_DEPTH: usize = 256;

/// Whether a node has a shader, and if so whether it is worth a transfer.
#[derive(PartialEq)]
pub enum Fit {
    None,
    IfThere,
    Worthwhile,
}

pub fn fit(model: &TypedModel, node: &TypedNode) -> Fit {
    let floats = |fact: &TypedFact| fact.datum_type == DatumType::F32 && fact.is_plain();
    let inputs = node.op_is::<Lookup>() || node.inputs.iter().all(|&input| model.outlet_fact(input).is_ok_and(floats));
    let readable = crate::passes::weights(&*node.op).all(|weight| weights::bits(weight).is_some() && weight.cols() > 1);
    let Some(output) =
        node.outputs.first().map(|output| &output.fact).filter(|fact| floats(fact) && inputs && readable)
    else {
        return Fit::None;
    };
    let simple = |views: &[View]| views.iter().all(|view| view.outer.len() <= AXES);
    let narrow = output.shape.last().is_some_and(|depth| depth.to_usize().is_ok_and(|depth| depth <= MAX_DEPTH));
    let attends = node.op_as::<Attention>().is_some_and(|op| simple(&op.views) && narrow);
    if attends
        || node.op_is::<Lookup>()
        || node.op_is::<Norm>()
        || node.op_as::<Linear>().is_some_and(|op| op.geometry.is_none())
    {
        return Fit::Worthwhile;
    }
    let moves = node.op_is::<AxisOp>() || node.op_is::<Slice>() || node.op_is::<Concat>() || node.op_is::<Cache>();
    let light = moves
        || node.op_as::<Rotary>().is_some_and(|op| simple(&op.views))
        || (operation(&*node.op).is_some() && output.rank() <= AXES);
    if light { Fit::IfThere } else { Fit::None }
}

/// As `shaders/elements.wgsl` numbers them.
fn operation(op: &dyn TypedOp) -> Option<usize> {
    if let Some(op) = op.downcast_ref::<Combine>() {
        return Some(1 + usize::from(op.multiply));
    }
    let TypedBinOp(op, _) = op.downcast_ref()?;
    [op.is::<Add>(), op.is::<Mul>()].iter().position(|&is| is).map(|at| at + 1)
}

#[derive(Debug)]
pub struct Step {
    op: Box<dyn TypedOp>,
    /// In the order of the op's weights.
    weights: Vec<Arc<Uploaded>>,
    /// The factors and bias of each product, and then those of a norm.
    vectors: Vec<Buffer>,
}

/// The weights on the device so far, by the address of the weight.
pub type Known = HashMap<*const Weight, Arc<Uploaded>>;

fn words<const N: usize>(numbers: [usize; N]) -> [u32; N] {
    numbers.map(|number| number as u32)
}

/// The lengths and then the strides of a view's outer axes, the fastest first.
fn dials(view: &View, shape: &[usize], symbols: &SymbolValues) -> TractResult<[u32; 2 * AXES]> {
    let mut words = [1, 1, 1, 1, 0, 0, 0, 0];
    for (axis, (len, stride)) in view.starts(shape, symbols)?.axes().enumerate() {
        (words[axis], words[AXES + axis]) = (len as u32, stride as u32);
    }
    Ok(words)
}

/// Where the elements of an operand lie: an offset, and a stride for each axis, the fastest first.
struct Strided<'a>(&'a Value, usize, [usize; AXES]);

impl Workspace {
    /// Elements past `valid` along the fastest axis become zeros.
    fn elements(&mut self, operation: usize, lens: [usize; AXES], valid: usize, [a, b, out]: [&Strided; 3]) {
        let scalars = words([a.1, b.1, out.1, valid, operation]);
        let all = [&words(lens)[..], &words(a.2), &words(b.2), &words(out.2), &scalars].concat();
        self.dispatch(
            Shader::Elements,
            &all,
            &[&a.0.buffer, &b.0.buffer, &out.0.buffer],
            lens.iter().product::<usize>().div_ceil(64),
        );
    }

    /// Copies `len` positions along `axis`, from `start` in `from` to `at` in `to`.
    fn copy_along(
        &mut self,
        axis: usize,
        (from, start): (&Value, usize),
        (to, at): (&Value, usize),
        len: usize,
    ) -> TractResult<()> {
        let alike = (0..to.shape.len()).all(|other| other == axis || from.shape[other] == to.shape[other]);
        ensure!(
            alike && start + len <= from.shape[axis] && at + len <= to.shape[axis],
            "shapes {:?} and {:?} do not fit",
            from.shape,
            to.shape
        );
        let (outer, inner): (usize, usize) = (to.shape[..axis].iter().product(), to.shape[axis + 1..].iter().product());
        let [from, to] = [(from, start), (to, at)]
            .map(|(value, first)| Strided(value, first * inner, [1, value.shape[axis] * inner, 0, 0]));
        self.elements(0, [len * inner, outer, 1, 1], len * inner, [&from, &from, &to]);
        Ok(())
    }
}

impl Step {
    pub fn new(gpu: &Gpu, op: &dyn TypedOp, known: &mut Known) -> TractResult<Step> {
        let mut upload = |weight: &Arc<Weight>| match known.get(&Arc::as_ptr(weight)) {
            Some(uploaded) => Ok(uploaded.clone()),
            None => Uploaded::new(gpu, weight)
                .map(|uploaded| known.entry(Arc::as_ptr(weight)).or_insert(uploaded.into()).clone()),
        };
        let weights = crate::passes::weights(op).map(&mut upload).collect::<TractResult<_>>()?;
        let (linear, or) = (op.downcast_ref::<Linear>(), |values: &Option<Arc<[f32]>>, fill: f32, len: usize| {
            values.as_deref().map_or(vec![fill; len], Vec::from)
        });
        let products = linear
            .into_iter()
            .flat_map(Linear::projections)
            .map(|p| [or(&p.factors, 1.0, p.weight.rows()), or(&p.bias, 0.0, p.weight.rows())].concat());
        let norm = op
            .downcast_ref::<Norm>()
            .or(linear.and_then(|op| op.norm.as_ref()))
            .map(|norm| [&norm.scale[..], &norm.bias].concat());
        let vectors = products
            .chain(norm)
            .map(|values| gpu.constant(bytemuck::cast_slice(&values)))
            .collect::<TractResult<_>>()?;
        let mut op: Box<dyn TypedOp> = tract_core::dyn_clone::clone_box(op);
        crate::passes::weights_mut(&mut *op)
            .into_iter()
            .for_each(|weight| *weight = Weight::stand_in(weight.site, weight.groups, weight.rows(), weight.cols()));
        Ok(Step { op, weights, vectors })
    }

    /// The rows of the table, if it is a lookup.
    pub fn table_rows(&self) -> Option<usize> {
        self.op.downcast_ref::<Lookup>().map(|op| op.weight.rows())
    }

    /// `shapes` are those of the outputs. `kept` is a cache's buffer, from one run to the next.
    pub fn record(
        &self,
        space: &mut Workspace,
        inputs: &[Value],
        shapes: &[TVec<usize>],
        symbols: &SymbolValues,
        kept: &mut Option<Value>,
    ) -> TractResult<TVec<Value>> {
        let (op, x, shape) = (&*self.op, &inputs[0], &shapes[0]);
        let size = |dim: &TDim| -> TractResult<usize> { Ok(dim.eval_to_i64(symbols)?.try_into()?) };
        if let Some(op) = op.downcast_ref::<Linear>() {
            return self.linear(space, op, inputs, shapes);
        } else if let Some(op) = op.downcast_ref::<Norm>() {
            return Ok(tvec!(self.norm(space, op, x)?));
        } else if let Some(op) = op.downcast_ref::<AxisOp>() {
            return Ok(tvec!(rearrange(space, op, x, shape)?));
        } else if let Some(op) = op.downcast_ref::<Cache>() {
            return Ok(tvec!(extend(space, op.axis, size(&op.past)?, x, shape, kept)?));
        }
        let out = space.value(shape)?;
        if let Some(op) = op.downcast_ref::<Lookup>() {
            let Uploaded { bits, blocks, parts } = &*self.weights[0];
            for part in parts {
                let all = words([x.len(), *blocks, op.weight.cols(), op.width, part.rows.start, part.rows.len()]);
                space.dispatch(
                    Shader::Lookup(*bits),
                    &all,
                    &[&part.codes, &part.scales, &x.buffer, &out.buffer],
                    (x.len() * op.width.div_ceil(8)).div_ceil(64),
                );
            }
        } else if let Some(op) = op.downcast_ref::<Attention>() {
            attend(space, op, inputs, &out, symbols)?;
        } else if let Some(op) = op.downcast_ref::<Rotary>() {
            let views = op.views.iter().zip(inputs).map(|(view, input)| dials(view, &input.shape, symbols));
            let all =
                [views.collect::<TractResult<Vec<_>>>()?.as_flattened(), &words([out.len(), shape[shape.len() - 1]])]
                    .concat();
            space.dispatch(
                Shader::Rotary,
                &all,
                &[&x.buffer, &inputs[1].buffer, &inputs[2].buffer, &out.buffer],
                out.len().div_ceil(64),
            );
        } else if let Some(&Concat { axis }) = op.downcast_ref() {
            space.copy_along(axis, (x, 0), (&out, 0), x.shape[axis])?;
            space.copy_along(axis, (&inputs[1], 0), (&out, x.shape[axis]), inputs[1].shape[axis])?;
        } else if let Some(Slice { axis, start, .. }) = op.downcast_ref() {
            space.copy_along(*axis, (x, size(start)?), (&out, 0), shape[*axis])?;
        } else {
            ensure!(
                tract_core::broadcast::multi_broadcast(&[&x.shape, &inputs[1].shape])? == *shape,
                "its inputs do not broadcast to {shape:?}"
            );
            let reversed = |shape: &[usize]| -> [usize; AXES] {
                std::array::from_fn(|axis| shape.iter().rev().nth(axis).copied().unwrap_or(1))
            };
            let [a, b, to] = [x, &inputs[1], &out].map(|value| {
                let lens = reversed(&value.shape);
                Strided(
                    value,
                    0,
                    std::array::from_fn(|axis| if lens[axis] == 1 { 0 } else { lens[..axis].iter().product() }),
                )
            });
            space.elements(operation(op).context("no shader computes it")?, reversed(shape), out.len(), [&a, &b, &to]);
        }
        Ok(tvec!(out))
    }

    fn norm(&self, space: &mut Workspace, op: &Norm, x: &Value) -> TractResult<Value> {
        let (out, rows) = (space.value(&x.shape)?, x.len() / op.scale.len());
        let all = words([rows, op.scale.len(), op.centred.into(), op.epsilon.to_bits() as usize]);
        space.dispatch(Shader::Norm, &all, &[&x.buffer, &self.vectors[self.vectors.len() - 1], &out.buffer], rows);
        Ok(out)
    }

    fn linear(
        &self,
        space: &mut Workspace,
        op: &Linear,
        inputs: &[Value],
        shapes: &[TVec<usize>],
    ) -> TractResult<TVec<Value>> {
        let (rows, cols): (usize, _) = (op.row_shape(&inputs[0].shape)?.iter().product(), op.channels());
        let mut x = op.norm.as_ref().map_or(Ok(inputs[0].clone()), |norm| self.norm(space, norm, &inputs[0]))?;
        if !cols.is_multiple_of(BLOCK) {
            let (width, from) = (cols.next_multiple_of(BLOCK), Strided(&x, 0, [1, cols, 0, 0]));
            let padded = space.value(&[rows, width])?;
            space.elements(0, [width, rows, 1, 1], cols, [&from, &from, &Strided(&padded, 0, [1, width, 0, 0])]);
            x = padded;
        }
        let (mut held, mut residuals, mut outputs) =
            (self.weights.iter().zip(&self.vectors), inputs[1..].iter(), tvec!());
        for (branch, shape) in op.branches.iter().zip(shapes) {
            let (out, residual) = (space.value(shape)?, branch.residual.then(|| residuals.next()).flatten());
            ensure!(
                residual.is_none_or(|residual| residual.shape == *shape),
                "cannot add a residual of another shape to {shape:?}"
            );
            // A gate is a second product, which multiplies what the first has stored.
            for (index, (projection, (weight, vectors))) in branch.projections().zip(&mut held).enumerate() {
                let last = index == 1 || branch.gate.is_none();
                let store = words([index, (last && residual.is_some()).into(), (last && branch.rectify).into()]);
                for part in &weight.parts {
                    let sizes =
                        words([rows, weight.blocks, part.rows.len(), part.rows.start, projection.weight.rows()]);
                    let (shader, groups) = match rows {
                        ..=FEW_ROWS => (Shader::Vector(weight.bits), rows * part.rows.len().div_ceil(16)),
                        _ => (Shader::Matrix(weight.bits), rows.div_ceil(64) * part.rows.len().div_ceil(64)),
                    };
                    let buffers =
                        [&part.codes, &part.scales, &x.buffer, vectors, &residual.unwrap_or(&x).buffer, &out.buffer];
                    space.dispatch(shader, &[&sizes[..], &store, &activation(projection)].concat(), &buffers, groups);
                }
            }
            outputs.push(out);
        }
        Ok(outputs)
    }
}

/// As `shaders/product.wgsl` numbers them, and the bounds of a clamp.
fn activation(projection: &Projection) -> [u32; 3] {
    match projection.activation {
        Activation::Identity => [0; 3],
        Activation::Clamp(low, high) => [1, low.max(f32::MIN).to_bits(), high.min(f32::MAX).to_bits()],
        Activation::Gelu => [2, 0, 0],
        Activation::GeluTanh => [3, 0, 0],
        Activation::Silu => [4, 0, 0],
        Activation::HardSwish => [5, 0, 0],
    }
}

/// Only a move past other lengths than 1 copies anything.
fn rearrange(space: &mut Workspace, op: &AxisOp, x: &Value, shape: &[usize]) -> TractResult<Value> {
    ensure!(x.len() == shape.iter().product::<usize>(), "cannot reshape {:?} to {shape:?}", x.shape);
    if let &AxisOp::Move(from, to) = op {
        let cuts =
            if from < to { [0, from, from + 1, to + 1, shape.len()] } else { [0, to, from, from + 1, shape.len()] };
        let [outer, first, second, inner] =
            [0, 1, 2, 3].map(|part| x.shape[cuts[part]..cuts[part + 1]].iter().product::<usize>());
        if first > 1 && second > 1 {
            let (out, whole) = (space.value(shape)?, first * second * inner);
            let from = Strided(x, 0, [1, second * inner, inner, whole]);
            space.elements(
                0,
                [inner, first, second, outer],
                inner,
                [&from, &from, &Strided(&out, 0, [1, inner, first * inner, whole])],
            );
            return Ok(out);
        }
    }
    Ok(Value { buffer: x.buffer.clone(), shape: shape.into() })
}

/// Writes `new` after the `past` positions of a cache, which grows when its shape does.
fn extend(
    space: &mut Workspace,
    axis: usize,
    past: usize,
    new: &Value,
    shape: &[usize],
    kept: &mut Option<Value>,
) -> TractResult<Value> {
    let cache = match kept.take() {
        Some(cache) if *cache.shape == *shape => cache,
        old => {
            let grown =
                Value { buffer: space.gpu.storage(4 * shape.iter().product::<usize>())?.into(), shape: shape.into() };
            old.filter(|_| past > 0).map_or(Ok(()), |old| space.copy_along(axis, (&old, 0), (&grown, 0), past))?;
            grown
        }
    };
    space.copy_along(axis, (new, 0), (&cache, past), new.shape[axis])?;
    Ok(kept.insert(cache).clone())
}

fn attend(
    space: &mut Workspace,
    op: &Attention,
    inputs: &[Value],
    out: &Value,
    symbols: &SymbolValues,
) -> TractResult<()> {
    let shapes: TVec<&[usize]> = inputs.iter().map(|input| &*input.shape).collect();
    let ((keys, depth), value_depth) =
        (op.keys_and_depth(&shapes, &out.shape, symbols)?, out.shape[out.shape.len() - 1]);
    // Without a mask, the values stand in for it and are not read.
    let operands = [0, 1, 2, inputs.len() - 1];
    let views = operands
        .iter()
        .map(|&input| dials(&op.views[input], shapes[input], symbols))
        .collect::<TractResult<Vec<_>>>()?;
    let strides = words(operands.map(|input| op.views[input].row_axis(shapes[input]).1));
    let (rows, interleaved) =
        (out.len() / value_depth.max(1), out.shape[op.query_axis + 1..out.shape.len() - 1].iter().product());
    let sizes = words([
        rows,
        out.shape[op.query_axis],
        keys,
        depth,
        value_depth,
        interleaved,
        (inputs.len() > 3).into(),
        (op.views[inputs.len() - 1].cols(shapes[inputs.len() - 1]) > 1).into(),
        op.zero_nan.into(),
    ]);
    let [q, k, v, mask] = operands.map(|input| &*inputs[input].buffer);
    space.dispatch(
        Shader::Attention,
        &[views.as_flattened(), &strides, &sizes, &[op.scale, op.softcap.unwrap_or(0.0)].map(f32::to_bits)].concat(),
        &[q, k, v, mask, &out.buffer],
        rows,
    );
    Ok(())
}
