//! Small functions of matrices: triangles, determinants, odd products and mel filters.

use super::tensors::{Number, around, scalar, slice_mut, values, volume, zeros};
use tract_core::internal::*;

fn sides(x: &Tensor) -> TractResult<(&[usize], usize, usize)> {
    let &[ref batch @ .., rows, columns] = x.shape() else { bail!("a shape of {:?} holds no matrix", x.shape()) };
    Ok((batch, rows, columns))
}

/// Zeroes what lies below or above a diagonal.
pub fn triangle(mut x: Tensor, diagonal: i64, upper: bool) -> TractResult<Tensor> {
    let ((_, rows, columns), size) = (sides(&x)?, x.datum_type().size_of());
    ensure!(x.datum_type().is_copy(), "it takes no tensor of {:?}", x.datum_type());
    for (row, bytes) in x.as_bytes_mut().chunks_exact_mut((columns * size).max(1)).enumerate() {
        let split = diagonal.saturating_add((row % rows) as i64 + i64::from(!upper)).clamp(0, columns as i64);
        let (left, right) = bytes.split_at_mut(split as usize * size);
        if upper { left } else { right }.fill(0);
    }
    Ok(x)
}

/// By elimination, with the largest pivot in each column.
pub fn determinants(x: &Tensor) -> TractResult<Tensor> {
    let (batch, rows, n) = sides(x)?;
    ensure!(rows == n, "a matrix of {rows} by {n} has no determinant");
    let (mut x, mut y) = (values::<f64>(x)?.into_owned(), zeros(DatumType::F64, batch)?);
    for (index, product) in slice_mut::<f64>(&mut y).iter_mut().enumerate() {
        let matrix = &mut x[index * n * n..][..n * n];
        *product = 1.0;
        for column in 0..n {
            let size = |row: &usize| matrix[row * n + column].abs();
            let best = (column..n).max_by(|a, b| size(a).total_cmp(&size(b))).unwrap_or(column);
            (0..n).for_each(|at| matrix.swap(column * n + at, best * n + at));
            let (pivot, below) = matrix[column * n..].split_at_mut(n);
            *product *= if best == column { pivot[column] } else { -pivot[column] };
            for row in below.chunks_exact_mut(n).filter(|_| pivot[column] != 0.0) {
                let factor = row[column] / pivot[column];
                row.iter_mut().zip(&*pivot).for_each(|(value, pivot)| *value -= factor * pivot);
            }
        }
    }
    Ok(y)
}

/// Visits every combination of the axes, of which each moves every tensor by its own step.
pub fn einsum<T: Number>(axes: &AxesMapping, inputs: &[TValue]) -> TractResult<Tensor> {
    ensure!(axes.input_count() == inputs.len() && axes.output_count() == 1, "its equation does not fit its inputs");
    let (mut shape, mut loops) = (vec![1; axes.rank(InOut::Out(0))], vec![]);
    for axis in axes.iter_all_axes() {
        let (mut len, mut steps) = (1, vec![0; inputs.len() + 1]);
        for (index, &at) in
            axis.inputs.iter().enumerate().flat_map(|(index, all)| all.iter().map(move |at| (index, at)))
        {
            let [_, own, step] = around(inputs[index].shape(), at)?;
            ensure!(own == 1 || len == 1 || own == len, "its axis {} has the lengths {len} and {own}", axis.repr);
            if own != 1 {
                (len, steps[index]) = (own, steps[index] + step);
            }
        }
        axis.outputs[0].iter().for_each(|&at| shape[at] = len);
        loops.push((len, steps));
    }
    let mut y = zeros(T::datum_type(), &shape)?;
    for (axis, (_, steps)) in axes.iter_all_axes().zip(&mut loops) {
        steps[inputs.len()] = axis.outputs[0].iter().map(|&at| y.strides()[at] as usize).sum();
    }
    let operands = inputs.iter().map(|x| values::<T>(x)).collect::<TractResult<Vec<_>>>()?;
    let (out, mut offsets) = (slice_mut::<T>(&mut y), vec![0; inputs.len() + 1]);
    for mut rest in 0..volume(&loops.iter().map(|(len, _)| *len).collect::<Vec<_>>())? {
        offsets.fill(0);
        for (len, steps) in &loops {
            offsets.iter_mut().zip(steps).for_each(|(offset, step)| *offset += rest % len * step);
            rest /= len;
        }
        let (term, sum) = (
            operands.iter().zip(&offsets).fold(T::ONE, |term, (x, &at)| x[at].times(term)),
            &mut out[offsets[inputs.len()]],
        );
        *sum = sum.plus(term);
    }
    Ok(y)
}

/// Triangular filters that are evenly spaced in mels, as `[frequencies, bands]`.
pub fn mel_weights([bands, dft_length, rate, lowest, highest]: [&Tensor; 5]) -> TractResult<Tensor> {
    let (bands, dft_length) = (usize::try_from(scalar::<i64>(bands)?)?, usize::try_from(scalar::<i64>(dft_length)?)?);
    let (rate, ends, rows) = (scalar::<f64>(rate)?, [scalar::<f64>(lowest)?, scalar(highest)?], dft_length / 2 + 1);
    let row = |hertz: f64| ((dft_length + 1) as f64 * hertz / rate).floor();
    let fits = ends[0] <= ends[1] && ends.iter().all(|&end| (0.0..rows as f64).contains(&row(end)));
    ensure!(fits, "the edges {ends:?} do not fit a sample rate of {rate}");
    let [low, high] = ends.map(|hertz| 2595.0 * (1.0 + hertz / 700.0).log10());
    let edge = |index: usize| {
        let mel = low + index as f64 * (high - low) / (bands + 2) as f64;
        (row(700.0 * (10f64.powf(mel / 2595.0) - 1.0)) as usize).min(rows - 1)
    };
    let mut y = zeros(DatumType::F64, &[rows, bands])?;
    let weights = slice_mut::<f64>(&mut y);
    for band in 0..bands {
        let [left, centre, right] = [band, band + 1, band + 2].map(edge);
        (left..centre).for_each(|at| weights[at * bands + band] = (at - left) as f64 / (centre - left) as f64);
        (centre..right).for_each(|at| weights[at * bands + band] = (right - at) as f64 / (right - centre) as f64);
        weights[centre * bands + band] = 1.0;
    }
    Ok(y)
}
