//! Max pooling and depthwise convolution, done channels-last like the convolutions around them.

use super::pattern::{fact, is_f32};
use crate::ops::{Depthwise, Filter, floats};
use crate::passes::wire::{channels_last, wire};
use tract_core::internal::*;
use tract_core::ops::cnn::{Conv, KernelFormat, MaxPool};
use tract_quant_kernels::{Activation, Kernel};

pub fn detect(kernel: Kernel, model: &TypedModel, node: &TypedNode) -> TractResult<Option<TypedModelPatch>> {
    rule_if!(is_f32(node));
    let (geometry, depthwise) = match (node.op_as::<MaxPool>(), node.op_as::<Conv>()) {
        (Some(pool), _) if pool.pool_spec.data_format.c_is_last() => (&pool.pool_spec, None),
        (_, Some(conv)) => {
            rule_if_some!(depthwise = depthwise(model, node, conv));
            (&conv.pool_spec, Some(depthwise))
        }
        _ => return Ok(None),
    };
    rule_if!((1..=3).contains(&geometry.rank()));
    let (mut patch, op) = (TypedModelPatch::default(), Filter { kernel, geometry: geometry.clone(), depthwise });
    let x = patch.tap_model(model, node.inputs[0])?;
    let y = channels_last(&mut patch, &node.name, geometry, x, |patch, x| wire(patch, &node.name, op, &[x]))?;
    patch.shunt_outside(model, node.id.into(), y)?;
    Ok(Some(patch))
}

fn depthwise(model: &TypedModel, node: &TypedNode, conv: &Conv) -> Option<Depthwise> {
    let (channels, spec) = (conv.group, &conv.pool_spec);
    if conv.quantized
        || conv.kernel_fmt != KernelFormat::OIHW
        || [spec.input_channels, spec.output_channels] != [channels; 2]
    {
        return None;
    }
    let constant = |slot: usize| floats(fact(model, node.inputs[slot]).konst.as_ref()?).ok();
    let (weights, bias) = (constant(1)?, constant(2)?);
    let taps = weights.len() / channels;
    Some(Depthwise {
        weights: (0..weights.len()).map(|at| weights[at % channels * taps + at / channels]).collect(),
        bias: bias.iter().copied().cycle().take(channels).collect(),
        activation: Activation::Identity,
    })
}
