//! Finding the sites of a tract graph, and handing them to this crate's ops as they are.

use super::swap::bodies;
use super::wire::{permute, wire, wire_conv, wire_transposed_conv};
use crate::encode::from_ggml;
use crate::ops::recurrent::Recurrent;
use crate::ops::{Linear, Lookup};
use crate::site::{Reason, Site, Sites};
use crate::weight::Weight;
use bytes::Bytes;
use tract_core::internal::*;
use tract_core::ops::array::{Gather, MultiBroadcastTo};
use tract_core::ops::cast::{Cast, cast};
use tract_core::ops::cnn::{Conv, Deconv, KernelFormat, PaddingSpec};
use tract_core::ops::einsum::EinSum;
use tract_core::ops::identity::Identity;
use tract_linalg::block_quant::BlockQuantStorage;
use tract_quant_kernels::{Bits, FloatMatrix, FloatType};

/// Turns `model` into the portable graph, and returns its sites. Those that this crate's ops held
/// already are among them.
pub fn find(model: &mut TypedModel) -> TractResult<Vec<Site>> {
    let mut sites = Sites::default();
    find_in(model, &mut sites)?;
    Ok(sites.into_list())
}

fn find_in(model: &mut TypedModel, sites: &mut Sites) -> TractResult<()> {
    for id in model.eval_order()? {
        let TypedNode { name, op, .. } = model.node_mut(id);
        bodies(&mut **op).into_iter().try_for_each(|body| find_in(body, sites))?;
        if let Some(linear) = op.downcast_mut::<Linear>() {
            let op = if linear.geometry.is_some() { "Conv" } else { "MatMul" };
            linear
                .projections_mut()
                .for_each(|projection| projection.weight = sites.adopt(&projection.weight, op, name));
        } else if let Some(lookup) = op.downcast_mut::<Lookup>() {
            lookup.weight = sites.adopt(&lookup.weight, "Gather", name);
        } else if let Some(Recurrent { weight: Some(weight), spec, .. }) = op.downcast_mut() {
            *weight = sites.adopt(weight, spec.op_type(), name);
        }
        let mut finder = Finder { model, node: model.node(id), sites, patch: TypedModelPatch::default() };
        if let Some(y) = finder.replacement()? {
            let Finder { node, mut patch, .. } = finder;
            let y = convert(&mut patch, &node.name, y, node.outputs[0].fact.datum_type)?;
            patch.shunt_outside(model, id.into(), y)?;
            patch.apply(model)?;
        }
    }
    model.compact()
}

struct Finder<'a> {
    model: &'a TypedModel,
    node: &'a TypedNode,
    sites: &'a mut Sites,
    patch: TypedModelPatch,
}

/// A constant, and the name of the node that stores it.
struct Constant<'a> {
    name: &'a str,
    tensor: Arc<Tensor>,
}

impl AsRef<[u8]> for Constant<'_> {
    fn as_ref(&self) -> &[u8] {
        self.tensor.as_bytes()
    }
}

/// tract leaves big constants unfolded behind the ops that rearrange them.
fn constant(model: &TypedModel, outlet: OutletId) -> Option<Constant<'_>> {
    let node = model.node(outlet.node);
    if let Some(tensor) = &node.outputs[outlet.slot].fact.konst {
        return (tensor.len() > 0).then(|| Constant { name: &node.name, tensor: tensor.clone() });
    }
    if !(node.op_is::<AxisOp>() || node.op_is::<Cast>() || node.op_is::<Identity>()) {
        return None;
    }
    let input = constant(model, node.inputs[0]).filter(|input| input.tensor.is_plain_ram())?;
    let tensor = node.op.eval_out_of_plan(tvec!(input.tensor.into_tvalue())).ok()??.pop()?.into_arc_tensor();
    Some(Constant { name: input.name, tensor })
}

fn float_type(tensor: &Tensor) -> Option<FloatType> {
    match tensor.datum_type() {
        DatumType::F32 => Some(FloatType::F32),
        DatumType::F16 => Some(FloatType::F16),
        DatumType::BF16 => Some(FloatType::Bf16),
        _ => None,
    }
}

fn convert(model: &mut TypedModel, name: &str, x: OutletId, to: DatumType) -> TractResult<OutletId> {
    if model.outlet_fact(x)?.datum_type == to { Ok(x) } else { wire(model, &format!("{name}.cast"), cast(to), &[x]) }
}

fn reshape_tail(model: &mut TypedModel, name: &str, x: OutletId, at: usize, to: TVec<TDim>) -> TractResult<OutletId> {
    let from: TVec<TDim> = model.outlet_fact(x)?.shape[at..].into();
    if from == to { Ok(x) } else { wire(model, &format!("{name}.reshape"), AxisOp::Reshape(at, from, to), &[x]) }
}

impl Finder<'_> {
    /// The node's output in `f32`, wired into the patch, if the node uses a site.
    fn replacement(&mut self) -> TractResult<Option<OutletId>> {
        let node = self.node;
        if let Some(op) = node.op_as::<EinSum>().filter(|op| !op.quantized && node.inputs.len() == 2) {
            self.product(op)
        } else if let Some(op) = node.op_as::<Conv>().filter(|op| !op.quantized) {
            self.conv(op)
        } else if let Some(op) = node.op_as::<Gather>() {
            self.lookup(op)
        } else if let Some(op) = node.op_as::<Deconv>() {
            self.transposed_conv(op)
        } else {
            Ok(None)
        }
    }

    fn skip(&mut self, constant: &Constant, op: &'static str, reason: Reason) -> Option<OutletId> {
        let site = Site::skipped(constant.name, constant.tensor.shape().into(), float_type(&constant.tensor)?, reason);
        let site = self.sites.skipped(site);
        self.sites.add_user(site, op, &self.node.name);
        None
    }

    /// The weight whose rows run over the axes `rows` of the constant, and its columns over `cols`.
    fn weight(
        &mut self,
        constant: Constant,
        op: &'static str,
        groups: usize,
        rows: &[usize],
        cols: &[usize],
    ) -> Option<Arc<Weight>> {
        let Constant { name, tensor } = constant;
        let (kind, shape) = (float_type(&tensor)?, tensor.shape().to_vec());
        let site = if let Some(storage) = tensor.storage_as::<BlockQuantStorage>() {
            let bits = [Bits::Four, Bits::Eight]
                .into_iter()
                .find(|&bits| storage.format().to_string() == format!("Q{}_0", bits as u8))?;
            let width = shape[shape.len() - 1];
            let matrix = from_ggml(storage.value().as_bytes(), bits, tensor.len() / width, width);
            self.sites.quantized(name, groups, matrix.filter(|_| rows.is_sorted() && cols == [shape.len() - 1])?)
        } else {
            let axes = |axes: &[usize]| {
                axes.iter().map(|&axis| (shape[axis], tensor.strides()[axis] as usize)).collect::<Vec<_>>()
            };
            let bytes =
                tensor.is_plain_ram().then(|| Bytes::from_owner(Constant { name: "", tensor: tensor.clone() }))?;
            self.sites.float(name, shape.clone(), groups, FloatMatrix::new(bytes, kind, &axes(rows), &axes(cols)))
        };
        self.sites.add_user(site, op, &self.node.name).weight.clone()
    }

    fn float_input(&mut self, slot: usize) -> TractResult<OutletId> {
        let x = self.patch.tap_model(self.model, self.node.inputs[slot])?;
        convert(&mut self.patch, &self.node.name, x, DatumType::F32)
    }

    /// Declutter may have split the weight's rows or columns over several axes, in any order.
    fn product(&mut self, op: &EinSum) -> TractResult<Option<OutletId>> {
        let (model, node) = (self.model, self.node);
        rule_if_some!(
            (slot, constant) = [1, 0].into_iter().find_map(|slot| Some((slot, constant(model, node.inputs[slot])?)))
        );
        let (x_shape, y_shape) = (&model.outlet_fact(node.inputs[1 - slot])?.shape, &node.outputs[0].fact.shape);
        // Pairs of an axis of the input or the output, and the matching axis of the other or of the weight.
        let (mut kept, mut reduced, mut made) = (vec![], vec![], vec![]);
        for axis in op.axes.iter_all_axes() {
            rule_if!(axis.inputs.iter().all(|places| places.len() <= 1));
            let in_weight = axis.inputs[slot].first().copied().filter(|&at| constant.tensor.shape()[at] > 1);
            let len = in_weight.map_or(1, |at| constant.tensor.shape()[at]).to_dim();
            match (axis.inputs[1 - slot].first().copied(), in_weight, axis.outputs[0].first().copied()) {
                (Some(x), None, Some(y)) => kept.push((x, y)),
                (Some(x), _, None) if x_shape[x] == len => reduced.push((x, in_weight)),
                (None, _, Some(y)) => made.push((y, in_weight)),
                (Some(x), Some(_), Some(y)) if x_shape[x].is_one() => {
                    reduced.push((x, None));
                    made.push((y, in_weight));
                }
                (None, None, None) => {}
                _ => return Ok(self.skip(&constant, "MatMul", Reason::NotAMatrix)),
            }
        }
        kept.sort_unstable();
        reduced.sort_unstable();
        made.sort_unstable();
        let [rows, cols] = [&made, &reduced].map(|axes| axes.iter().filter_map(|axis| axis.1).collect::<Vec<_>>());
        rule_if!(!cols.is_empty());
        rule_if_some!(weight = self.weight(constant, "MatMul", 1, &rows, &cols));

        let (x, name) = (self.float_input(1 - slot)?, &node.name);
        let order: Vec<usize> = kept.iter().map(|axis| axis.0).chain(reduced.iter().map(|axis| axis.0)).collect();
        let x = permute(&mut self.patch, name, x, &order)?;
        let x = reshape_tail(&mut self.patch, name, x, kept.len(), tvec!(weight.cols().to_dim()))?;
        let y = wire(&mut self.patch, name, Linear::new(weight, None), &[x])?;
        let y = reshape_tail(
            &mut self.patch,
            name,
            y,
            kept.len(),
            made.iter().map(|axis| y_shape[axis.0].clone()).collect(),
        )?;
        let places: Vec<usize> = kept.iter().map(|axis| axis.1).chain(made.iter().map(|axis| axis.0)).collect();
        let mut order: Vec<usize> = (0..places.len()).collect();
        order.sort_unstable_by_key(|&axis| places[axis]);
        permute(&mut self.patch, name, y, &order).map(Some)
    }

    fn conv(&mut self, op: &Conv) -> TractResult<Option<OutletId>> {
        rule_if_some!(constant = constant(self.model, self.node.inputs[1]));
        if op.group > 1 && op.group == op.pool_spec.input_channels {
            return Ok(self.skip(&constant, "Conv", Reason::Depthwise));
        }
        let rank = constant.tensor.rank();
        rule_if!(rank == op.pool_spec.rank() + 2 && (3..=5).contains(&rank));
        let (row, cols): (usize, Vec<usize>) = match op.kernel_fmt {
            KernelFormat::OIHW => (0, (2..rank).chain([1]).collect()),
            KernelFormat::OHWI if op.group == 1 => (0, (1..rank).collect()),
            KernelFormat::HWIO if op.group == 1 => (rank - 1, (0..rank - 1).collect()),
            _ => return Ok(None),
        };
        rule_if_some!(weight = self.weight(constant, "Conv", op.group, &[row], &cols));
        let (x, bias) = (self.float_input(0)?, self.bias()?);
        wire_conv(&mut self.patch, &self.node.name, &op.pool_spec, &weight, x, Some(bias)).map(Some)
    }

    fn transposed_conv(&mut self, op: &Deconv) -> TractResult<Option<OutletId>> {
        rule_if_some!(constant = constant(self.model, self.node.inputs[1]));
        if op.group > 1 {
            return Ok(self.skip(&constant, "ConvTranspose", Reason::TransposedConv));
        }
        let (rank, spec) = (constant.tensor.rank(), &op.pool_spec);
        rule_if!(op.kernel_format == KernelFormat::OIHW && rank == spec.rank() + 2 && spec.data_format.has_n());
        rule_if!(matches!(spec.padding, PaddingSpec::Explicit(..) | PaddingSpec::Valid));
        let rows: Vec<usize> = (2..rank).chain([0]).collect();
        rule_if_some!(weight = self.weight(constant, "ConvTranspose", 1, &rows, &[1]));
        let (x, bias) = (self.float_input(0)?, self.bias()?);
        let bias =
            wire(&mut self.patch, &self.node.name, MultiBroadcastTo::new([spec.output_channels].into()), &[bias])?;
        wire_transposed_conv(&mut self.patch, &self.node.name, spec, &op.adjustments, &weight, x, Some(bias)).map(Some)
    }

    /// A convolution's bias as a vector, which may have one value for all channels.
    fn bias(&mut self) -> TractResult<OutletId> {
        let bias = self.float_input(2)?;
        let len = self.patch.outlet_fact(bias)?.shape.volume();
        reshape_tail(&mut self.patch, &self.node.name, bias, 0, tvec!(len))
    }

    fn lookup(&mut self, op: &Gather) -> TractResult<Option<OutletId>> {
        rule_if_some!(constant = constant(self.model, self.node.inputs[0]).filter(|table| table.tensor.rank() == 2));
        rule_if_some!(weight = self.weight(constant, "Gather", 1, &[op.axis], &[1 - op.axis]));
        let (indices, name) = (self.patch.tap_model(self.model, self.node.inputs[1])?, &self.node.name);
        let y = wire(&mut self.patch, name, Lookup { width: weight.cols(), weight }, &[indices])?;
        let last = self.node.outputs[0].fact.rank() - 1;
        if op.axis == 0 || last == 0 {
            Ok(Some(y))
        } else {
            wire(&mut self.patch, name, AxisOp::Move(last, 0), &[y]).map(Some)
        }
    }
}
