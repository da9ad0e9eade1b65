//! Lengths in a form that NNEF can say.

use tract_core::internal::*;
use tract_core::ops::array::{MultiBroadcastTo, Slice};
use tract_core::ops::konst::Const;

/// Where lengths broadcast together and one is fixed, that is the result. NNEF has no word for the rest.
fn plain(dim: &TDim) -> TractResult<TDim> {
    let all = |terms: &[TDim]| terms.iter().map(plain).collect::<TractResult<Vec<_>>>();
    let fixed = |term: &TDim| term.as_i64().is_some_and(|len| len != 1);
    Ok(match dim {
        TDim::Val(_) | TDim::Sym(_) => dim.clone(),
        TDim::Add(terms) => all(terms)?.into_iter().sum(),
        TDim::Mul(terms) => all(terms)?.into_iter().product(),
        TDim::MulInt(factor, term) => plain(term)? * *factor,
        TDim::Div(term, divisor) => plain(term)? / *divisor,
        TDim::Broadcast(terms) if terms.iter().any(fixed) => {
            terms.iter().find(|term| fixed(term)).cloned().unwrap_or_default()
        }
        _ => bail!("NNEF cannot express the length {dim}; export the model with that dimension fixed"),
    })
}

/// Rewrites the lengths that an op holds.
pub fn simplify(op: &mut Box<dyn TypedOp>) -> TractResult<()> {
    let rewrite = |dim: &mut TDim| plain(dim).map(|plain| *dim = plain);
    if let Some(AxisOp::Reshape(_, _, to)) = op.downcast_mut::<AxisOp>() {
        to.iter_mut().try_for_each(rewrite)?;
    } else if let Some(Slice { start, end, .. }) = op.downcast_mut::<Slice>() {
        [start, end].into_iter().try_for_each(rewrite)?;
    } else if let Some(MultiBroadcastTo { shape }) = op.downcast_mut::<MultiBroadcastTo>() {
        *shape = shape.iter().map(plain).collect::<TractResult<TVec<_>>>()?.into();
    } else if let Some(Ok(dims)) = op.downcast_ref::<Const>().map(|op| op.val().to_plain_array_view::<TDim>()) {
        let mut dims = dims.to_owned();
        dims.iter_mut().try_for_each(rewrite)?;
        *op = Box::new(Const::new(dims.into_arc_tensor())?);
    }
    Ok(())
}
