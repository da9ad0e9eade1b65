//! This crate's tract ops. Each turns tensors into slices and calls a kernel.

mod attention;
mod cache;
mod combine;
mod concat;
pub mod conditions;
mod control;
mod dispatch;
pub mod dynamic;
mod filter;
mod late;
mod linear;
mod lookup;
mod norm;
pub mod overlap;
pub mod recurrent;
mod rotary;
pub mod standard;
pub mod transformer;
mod view;

pub use attention::Attention;
pub use cache::Cache;
pub use combine::Combine;
pub use concat::Concat;
pub use control::{Body, If, Loop, symbols_of};
pub use dispatch::{Dispatch, Typing};
pub use filter::{Depthwise, Filter};
pub use late::{After, CheckedGather, Fit, Late, Origin};
pub use linear::{Branch, Linear, Projection};
pub use lookup::{Lookup, row_of};
pub use norm::Norm;
pub use rotary::Rotary;
pub use view::View;

use std::cell::RefCell;
use tract_core::internal::*;
use tract_core::ops::cnn::PoolSpec;
use tract_linalg::multithread::{Executor, current_tract_executor};
use tract_quant_kernels::{Axis, Team, Window};

/// The parts of `Op` that every op here has alike. `mints` says whether it finds the value of a symbol.
macro_rules! op {
    ($type:ty, $name:expr $(, mints: $mints:expr)?) => {
        impl Eq for $type {}

        impl Op for $type {
            fn name(&self) -> StaticName {
                let name: fn(&$type) -> &'static str = $name;
                name(self).into()
            }

            $(fn mints_runtime_symbols(&self) -> bool {
                let mints: fn(&$type) -> bool = $mints;
                mints(self)
            })?

            fn validation(&self) -> Validation {
                Validation::Rounding
            }

            op_as_typed_op!();
        }
    };
}
pub(crate) use op;

/// Runs `work` with helpers from tract's executor.
fn with_team<R>(work: impl FnOnce(&Team) -> R) -> R {
    thread_local! {
        static TEAM: RefCell<Team> = RefCell::default();
    }
    let Executor::MultiThread(pool) = current_tract_executor() else { return work(&Team::default()) };
    TEAM.with_borrow_mut(|team| {
        if !team.draws_on(&pool) {
            *team = Team::new(pool);
        }
        work(team)
    })
}

pub fn floats(tensor: &Tensor) -> TractResult<&[f32]> {
    tensor.try_as_plain_ram()?.as_slice()
}

pub fn floats_mut(tensor: &mut Tensor) -> &mut [f32] {
    assert!(tensor.datum_type() == f32::datum_type() && tensor.is_plain_ram());
    // SAFETY: the type and the storage were just checked.
    unsafe { tensor.as_slice_mut_unchecked() }
}

/// A float tensor, every value of which the caller must write.
pub fn output(shape: &[usize]) -> TractResult<Tensor> {
    // SAFETY: the kernels write all of their outputs, and read none first.
    unsafe { Tensor::uninitialized::<f32>(shape) }
}

/// The shape that `spec` makes of a channels-last shape, less the channels.
fn pixels<D: DimLike>(spec: &PoolSpec, shape: &[D]) -> TractResult<TVec<D>> {
    let first = shape.len().checked_sub(spec.rank() + 1).context("the input has too few dimensions")?;
    let spatial = spec.computed_padding(&shape[first..shape.len() - 1]);
    Ok(shape[..first].iter().cloned().chain(spatial.into_iter().map(|dim| dim.convoluted)).collect())
}

/// How `spec` slides over a channels-last shape that [`pixels`] accepts.
fn window(spec: &PoolSpec, shape: &[usize]) -> TractResult<Window> {
    let spatial = &shape[shape.len() - 1 - spec.rank()..shape.len() - 1];
    let mut window = Window::POINT;
    for (index, dim) in spec.computed_padding(spatial).into_iter().enumerate() {
        let (input, taps, dilation) = (spatial[index], spec.kernel_shape[index], spec.dilation(index));
        ensure!(
            input > 0 && input + dim.pad_before + dim.pad_after > (taps - 1) * dilation,
            "an input of size {spatial:?} is too small for a window of {:?}",
            spec.kernel_shape
        );
        window.0[3 - spec.rank() + index] =
            Axis { input, output: dim.convoluted, taps, stride: spec.stride(index), dilation, pad: dim.pad_before };
    }
    Ok(window)
}
