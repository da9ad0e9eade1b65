//! The ops of classical machine learning that prepare features.

use super::build::*;
use super::reductions::reduce;
use crate::onnx::import::wiring::{Wiring, unsupported};
use crate::onnx::proto::{Attribute, Node};
use crate::ops::standard::{Function, Ngrams};
use tract_core::internal::*;
use tract_core::ops::nn::Reducer;

/// A vector counts as one row.
pub fn extract(w: &mut Wiring) -> Outputs {
    let (mut x, indices) = (numbers(w, 0)?, flatten(w, w.input(1)?)?);
    if w.fact(x).rank() == 1 {
        x = w.op(AxisOp::Add(0), &[x])?;
    }
    Ok(tvec!(w.onnx("Gather", &[x, indices], vec![Attribute::int("axis", -1)])?))
}

pub fn binarize(w: &mut Wiring) -> Outputs {
    let x = numbers(w, 0)?;
    let floats = if kind(w, x).is_float() { x } else { w.cast(x, DatumType::F64)? };
    let above = with(w, "Greater", floats, w.node.float("threshold", 0.0))?;
    Ok(tvec!(w.cast(above, kind(w, x))?))
}

pub fn scale(w: &mut Wiring) -> Outputs {
    let mut y = w.cast(w.input(0)?, DatumType::F32)?;
    for (name, op) in [("offset", "Sub"), ("scale", "Mul")] {
        if let Some(values) = w.node.floats(name) {
            let values = w.constant(tensor1(values))?;
            y = apply(w, op, &[y, values])?;
        }
    }
    Ok(tvec!(y))
}

/// A row whose norm is 0 stays as it is.
pub fn normalize(w: &mut Wiring) -> Outputs {
    let x = w.cast(w.input(0)?, DatumType::F32)?;
    let last = w.fact(x).rank().checked_sub(1).context("its input is a scalar")?;
    let norms = match w.node.text("norm", "MAX") {
        "MAX" => reduce(w, x, &[last], Reducer::Max)?,
        norm => {
            let axes = dims(w, &[last.into()])?;
            apply(w, &format!("Reduce{norm}"), &[x, axes])?
        }
    };
    let inputs = [with(w, "Equal", norms, 0)?, scalar(w, DatumType::F32, 1.0)?, norms];
    let divisors = apply(w, "Where", &inputs)?;
    Ok(tvec!(apply(w, "Div", &[x, divisors])?))
}

/// Trees for two classes may score only one of them. tract takes that score for a probability once it is transformed.
pub fn classify_by_trees(w: &mut Wiring) -> Outputs {
    let (node, transform) = (w.node, w.node.text("post_transform", "NONE"));
    let labels =
        node.ints("classlabels_int64s").map(<[i64]>::len).or(node.texts("classlabels_strings").map(|all| all.len()));
    let (classes, weights) =
        (node.ints("class_ids").unwrap_or_default(), node.floats("class_weights").unwrap_or_default());
    let single = labels == Some(2) && classes.iter().all(|&class| class == classes[0]);
    let probability = transform == "LOGISTIC" || (transform == "NONE" && weights.iter().all(|&weight| weight >= 0.0));
    if single && !(probability && classes.first() == Some(&0)) {
        return unsupported("TreeEnsembleClassifier with one score for two classes that is not a probability");
    }
    by_tract(w)
}

/// The pool lists the n-grams of each length in turn, from the positions that `ngram_counts` gives.
fn ngrams(node: &Node) -> TractResult<Ngrams> {
    let list = |name: &str| node.ints(name).with_context(|| format!("it has no {name}"));
    let (tokens, starts, mut columns) = (list("pool_int64s")?, list("ngram_counts")?, list("ngram_indexes")?.iter());
    let counted = count(node, "min_gram_length", 0, 1)?..=count(node, "max_gram_length", 0, 1)?;
    let ends = starts.iter().skip(1).map(|&end| end as usize).chain([tokens.len()]);
    let (mut pool, mut width) = (vec![], 0);
    for ((len, &start), end) in (1..).zip(starts).zip(ends) {
        for gram in tokens.get(start as usize..end).context("its ngram_counts do not fit its pool")?.chunks_exact(len) {
            let column = u32::try_from(*columns.next().context("it has too few ngram_indexes")?)? as usize;
            width = width.max(column + 1);
            pool.extend(counted.contains(&len).then(|| (gram.to_vec(), column)));
        }
    }
    pool.sort();
    Ok(Ngrams { pool, columns: width, skips: count(node, "max_skip_count", 0, 0)? })
}

pub fn tf_idf(w: &mut Wiring) -> Outputs {
    let (x, op, mode) = (numbers(w, 0)?, ngrams(w.node)?, w.node.text("mode", "TF"));
    let mut counted = shape(w, x);
    *counted.last_mut().context("its input is a scalar")? = op.columns.into();
    let mut y = function(w, Function::Ngrams(op), &[x], vec![(DatumType::F32, counted)])?[0];
    if mode == "IDF" {
        y = with(w, "Min", y, 1)?;
    }
    let Some(weights) = w.node.floats("weights").filter(|_| mode != "TF") else { return Ok(tvec!(y)) };
    let weights = w.constant(tensor1(weights))?;
    Ok(tvec!(apply(w, "Mul", &[y, weights])?))
}
