//! The ops of the portable graph, as NNEF primitives that name their weight by its label.

use super::manifest::label;
use crate::ops::overlap::OverlapAdd;
use crate::ops::recurrent::Recurrent;
use crate::ops::{Late, Linear, Lookup};
use crate::weight::{Values, Weight};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tract_core::ops::cnn::{PaddingSpec, PoolSpec};
use tract_core::ops::einsum::EinSum;
use tract_core::ops::nn::DataFormat;
use tract_nnef::ast::parse::parse_fragments;
use tract_nnef::internal::*;
use tract_nnef::ser::{array, ints, tuple_2};
use tract_quant_kernels::BLOCK;

pub const REGISTRY: &str = "tract_quant";
pub const MATMUL: &str = "tract_quant_matmul";
const CONV: &str = "tract_quant_conv";
const GATHER: &str = "tract_quant_gather";
const RECURRENT: &str = "tract_quant_recurrent";
const OVERLAP_ADD: &str = "tract_quant_overlap_add";

/// The weights of the graph being loaded, under the key [`REGISTRY`] among its resources.
#[derive(Debug)]
pub struct Weights(pub HashMap<String, Arc<Weight>>);

impl Resource for Weights {}

/// The product in tract's own ops, for a reader that has no such primitive.
pub fn stock_matmul() -> TractResult<FragmentDef> {
    let text = format!(
        "fragment {MATMUL}(input: tensor<scalar>, label: string, shape: integer[], padding: (integer, integer)[], expr: string)
            -> (output: tensor<scalar>)
        {{
            weight = variable<scalar>(label = label, shape = shape);
            padded = pad(input, padding = padding);
            output = tract_core_einsum([weight, padded], expr = expr, out_dt = \"f32\");
        }}"
    );
    parse_fragments(&text)?.pop().context("the text is a fragment")
}

pub fn framework() -> Nnef {
    let mut registry = Registry::new(REGISTRY);
    let with = |more: &[Parameter]| {
        [&[TypeName::Scalar.tensor().named("input"), TypeName::String.named("label")], more].concat()
    };
    let (list, output) = (|name| TypeName::Integer.array().named(name), [("output", TypeName::Scalar.tensor())]);
    registry.register_primitive(MATMUL, &with(&[]), &output, read_matmul);
    let window =
        [list("size"), list("stride"), list("dilation"), list("before"), list("after"), TypeName::String.named("same")];
    registry.register_primitive(CONV, &with(&window), &output, read_conv);
    registry.register_primitive(GATHER, &with(&[TypeName::Integer.named("width")]), &output, read_gather);
    let described = [TypeName::Scalar.tensor().array().named("inputs"), TypeName::String.named("json")];
    registry.register_primitive(OVERLAP_ADD, &described, &output, read_overlap_add);
    let states = ["all", "hidden", "cells"].map(|name| (name, TypeName::Scalar.tensor()));
    registry.register_primitive(
        RECURRENT,
        &[&described[..], &[TypeName::String.named("label")]].concat(),
        &states,
        read_recurrent,
    );
    #[cfg(feature = "quantize")]
    {
        registry.register_dumper(write_recurrent);
        registry.register_dumper(write_overlap_add);
        registry.register_dumper(write_linear);
        registry.register_dumper(write_lookup);
        registry.register_dumper(write_einsum);
    }
    super::standard::register(&mut registry);
    let mut framework = tract_nnef::nnef().with_registry(registry);
    framework.allow_extended_identifier_syntax(true);
    framework
}

fn labelled_weight(builder: &ModelBuilder, label: &str) -> TractResult<Arc<Weight>> {
    let weights = builder.proto_model.resources.get(REGISTRY).and_then(|weights| weights.downcast_ref::<Weights>());
    weights.and_then(|weights| weights.0.get(label).cloned()).with_context(|| format!("it has no {label:?}"))
}

fn operands(builder: &mut ModelBuilder, call: &ResolvedInvocation) -> TractResult<(OutletId, Arc<Weight>)> {
    let label: String = call.named_arg_as(builder, "label")?;
    Ok((call.named_arg_as(builder, "input")?, labelled_weight(builder, &label)?))
}

/// An op's inputs, and its parameters from JSON.
fn read_described<T: DeserializeOwned>(
    builder: &mut ModelBuilder,
    call: &ResolvedInvocation,
) -> TractResult<(TVec<OutletId>, T)> {
    let json: String = call.named_arg_as(builder, "json")?;
    Ok((call.named_arg_as(builder, "inputs")?, serde_json::from_str(&json)?))
}

fn write_described(
    ast: &IntoAst,
    node: &TypedNode,
    primitive: &str,
    parameters: &impl Serialize,
    more: &[(&str, RValue)],
) -> TractResult<Option<Arc<RValue>>> {
    let inputs: Vec<RValue> = node.inputs.iter().map(|input| (*ast.mapping[input]).clone()).collect();
    let json = [("json", string(serde_json::to_string(parameters)?))];
    Ok(Some(invocation(primitive, &[array(inputs).into()], &[&json, more].concat())))
}

fn read_overlap_add(builder: &mut ModelBuilder, call: &ResolvedInvocation) -> TractResult<Value> {
    let (inputs, op) = read_described::<OverlapAdd>(builder, call)?;
    builder.wire(op, &inputs)
}

fn write_overlap_add(ast: &mut IntoAst, node: &TypedNode, op: &OverlapAdd) -> TractResult<Option<Arc<RValue>>> {
    write_described(ast, node, OVERLAP_ADD, op, &[])
}

/// The label is empty if the state's weight is among the inputs.
fn read_recurrent(builder: &mut ModelBuilder, call: &ResolvedInvocation) -> TractResult<Value> {
    let ((inputs, spec), label) = (read_described(builder, call)?, call.named_arg_as::<String>(builder, "label")?);
    let weight = (!label.is_empty()).then(|| labelled_weight(builder, &label)).transpose()?;
    builder.wire(Recurrent::new(spec, weight)?, &inputs)
}

fn write_recurrent(ast: &mut IntoAst, node: &TypedNode, op: &Recurrent) -> TractResult<Option<Arc<RValue>>> {
    let label = op.weight.as_ref().map_or(String::new(), |weight| label(weight.site));
    write_described(ast, node, RECURRENT, &op.spec, &[("label", string(label))])
}

fn read_matmul(builder: &mut ModelBuilder, call: &ResolvedInvocation) -> TractResult<Value> {
    let (x, weight) = operands(builder, call)?;
    builder.wire(Linear::new(weight, None), &[x])
}

fn read_gather(builder: &mut ModelBuilder, call: &ResolvedInvocation) -> TractResult<Value> {
    let ((indices, weight), width) = (operands(builder, call)?, call.named_arg_as(builder, "width")?);
    builder.wire(Lookup { weight, width }, &[indices])
}

fn read_conv(builder: &mut ModelBuilder, call: &ResolvedInvocation) -> TractResult<Value> {
    let ((x, weight), same): (_, String) = (operands(builder, call)?, call.named_arg_as(builder, "same")?);
    let mut list = |name: &str| call.named_arg_as::<TVec<usize>>(builder, name);
    let (kernel_shape, strides, dilations) = (list("size")?, list("stride")?, list("dilation")?);
    let padding = match same.as_str() {
        "upper" => PaddingSpec::SameUpper,
        "lower" => PaddingSpec::SameLower,
        _ => PaddingSpec::Explicit(list("before")?, list("after")?),
    };
    let taps: usize = kernel_shape.iter().product();
    ensure!(
        (1..=3).contains(&kernel_shape.len()) && weight.cols().is_multiple_of(taps),
        "a window of {kernel_shape:?} does not fit its weight"
    );
    let (input_channels, output_channels) = (weight.cols() / taps * weight.groups, weight.rows());
    let (strides, dilations, data_format) = (Some(strides), Some(dilations), DataFormat::NHWC);
    let geometry = PoolSpec { data_format, kernel_shape, padding, dilations, strides, input_channels, output_channels };
    builder.wire(Linear::new(weight, Some(geometry)), &[x])
}

fn write_linear(ast: &mut IntoAst, node: &TypedNode, op: &Linear) -> TractResult<Option<Arc<RValue>>> {
    let (weight, x) = (&op.branches[0].main.weight, [ast.mapping[&node.inputs[0]].clone()]);
    ensure!(*op == Linear::new(weight.clone(), op.geometry.clone()), "it has been fused, and is not portable");
    let named = ("label", string(label(weight.site)));
    let Some(spec) = &op.geometry else {
        let padded = if matches!(weight.values, Values::Float(_)) {
            weight.cols()
        } else {
            weight.cols().next_multiple_of(BLOCK)
        };
        let rows: String = ('a'..).filter(|axis| !"nk".contains(*axis)).take(node.outputs[0].fact.rank() - 1).collect();
        let padding =
            rows.chars().map(|_| 0).chain([padded - weight.cols()]).map(|after| tuple_2(numeric(0), numeric(after)));
        let for_stock = [
            ("shape", ints(&[weight.rows(), padded])),
            ("padding", array(padding.collect::<Vec<_>>())),
            ("expr", string(format!("nk,{rows}k->{rows}n"))),
        ];
        return Ok(Some(invocation(MATMUL, &x, &[&[named], &for_stock[..]].concat())));
    };
    let none = tvec![0; spec.rank()];
    let (before, after, same) = match &spec.padding {
        PaddingSpec::Explicit(before, after) => (before, after, ""),
        PaddingSpec::Valid => (&none, &none, ""),
        PaddingSpec::SameUpper => (&none, &none, "upper"),
        PaddingSpec::SameLower => (&none, &none, "lower"),
        other => bail!("a convolution has the padding {other:?}"),
    };
    let (size, stride, dilation) =
        (("size", ints(&spec.kernel_shape)), ("stride", ints(&spec.strides())), ("dilation", ints(&spec.dilations())));
    Ok(Some(invocation(
        CONV,
        &x,
        &[named, size, stride, dilation, ("before", ints(before)), ("after", ints(after)), ("same", string(same))],
    )))
}

fn write_lookup(ast: &mut IntoAst, node: &TypedNode, op: &Lookup) -> TractResult<Option<Arc<RValue>>> {
    let arguments = [("label", string(label(op.weight.site))), ("width", numeric(op.width))];
    Ok(Some(invocation(GATHER, &[ast.mapping[&node.inputs[0]].clone()], &arguments)))
}

/// tract would write it as a `matmul` among reshapes, which takes long to undo. The writer hides it in a [`Late`].
fn write_einsum(ast: &mut IntoAst, node: &TypedNode, op: &Late) -> TractResult<Option<Arc<RValue>>> {
    rule_if_some!(einsum = op.0.downcast_ref::<EinSum>());
    let inputs: Vec<RValue> = node.inputs.iter().map(|input| (*ast.mapping[input]).clone()).collect();
    let arguments = [("expr", string(einsum.axes.to_string())), ("out_dt", string("f32"))];
    Ok(Some(invocation("tract_core_einsum", &[array(inputs).into()], &arguments)))
}
