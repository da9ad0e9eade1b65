//! Tensors as slices: their elements, their types, and copying their rows.

use tract_core::internal::*;

/// The most elements that a function may make in one tensor or table.
const MAX_ELEMENTS: u64 = 1 << 32;

/// The three types that arithmetic is compiled for. Every other one is widened to one of them.
pub trait Number: Datum + Copy + PartialOrd {
    const ZERO: Self;
    const ONE: Self;

    fn plus(self, other: Self) -> Self;

    fn times(self, other: Self) -> Self;

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// A NaN wins, here and in `lesser`.
    fn greater(self, other: Self) -> Self {
        if other > self || other.is_nan() { other } else { self }
    }

    fn lesser(self, other: Self) -> Self {
        if other < self || other.is_nan() { other } else { self }
    }

    /// A total order, with NaN last.
    fn order(self, other: Self) -> std::cmp::Ordering {
        self.partial_cmp(&other).unwrap_or_else(|| self.is_nan().cmp(&other.is_nan()))
    }
}

macro_rules! number {
    ($type:ty, $plus:path, $times:path) => {
        impl Number for $type {
            const ZERO: $type = 0 as $type;
            const ONE: $type = 1 as $type;

            fn plus(self, other: $type) -> $type {
                $plus(self, other)
            }

            fn times(self, other: $type) -> $type {
                $times(self, other)
            }
        }
    };
}
number!(f32, std::ops::Add::add, std::ops::Mul::mul);
number!(f64, std::ops::Add::add, std::ops::Mul::mul);
number!(i64, i64::wrapping_add, i64::wrapping_mul);

/// Calls a function that is generic over [`Number`], with the type that holds every value of the given one.
macro_rules! widened {
    ($kind:expr, $function:ident($($argument:expr),*)) => {
        match $kind {
            DatumType::F64 => $function::<f64>($($argument),*),
            kind if kind.is_float() => $function::<f32>($($argument),*),
            _ => $function::<i64>($($argument),*),
        }
    };
}
pub(super) use widened;

/// The elements as another type. They are copied only if the type differs.
pub fn values<T: Datum>(x: &Tensor) -> TractResult<Cow<'_, [T]>> {
    if x.datum_type() == DatumType::U64 && T::datum_type() == DatumType::I64 {
        ensure!(slice::<u64>(x)?.iter().all(|&value| value >> 63 == 0), "it takes no integer above 2^63 - 1");
    }
    Ok(match x.cast_to::<T>()? {
        Cow::Borrowed(x) => Cow::Borrowed(slice(x)?),
        Cow::Owned(x) => Cow::Owned(slice(&x)?.to_vec()),
    })
}

fn slice<T: Datum>(x: &Tensor) -> TractResult<&[T]> {
    x.try_as_plain_ram()?.as_slice()
}

pub fn slice_mut<T: Datum>(x: &mut Tensor) -> &mut [T] {
    assert!(x.datum_type() == T::datum_type() && x.is_plain_ram());
    // SAFETY: the type and the storage were just checked.
    unsafe { x.as_slice_mut_unchecked() }
}

/// The one element of a tensor of any rank.
pub fn scalar<T: Datum + Copy>(x: &Tensor) -> TractResult<T> {
    ensure!(x.len() == 1, "it needs one value, where it was given a tensor of shape {:?}", x.shape());
    Ok(values(x)?[0])
}

pub fn convert(x: Tensor, kind: DatumType) -> TractResult<Tensor> {
    Ok(if x.datum_type() == kind { x } else { x.cast_to_dt(kind)?.into_owned() })
}

pub fn map(x: &Tensor, function: fn(f64) -> f64) -> TractResult<Tensor> {
    let mut y = x.cast_to::<f64>()?.into_owned();
    slice_mut::<f64>(&mut y).iter_mut().for_each(|value| *value = function(*value));
    Ok(y)
}

pub fn bit_cast(x: &Tensor, kind: DatumType) -> TractResult<Tensor> {
    // Not every byte is a valid `bool`.
    let mut y = zeros(if kind == DatumType::Bool { DatumType::U8 } else { kind }, x.shape())?;
    ensure!(x.datum_type().is_copy() && x.datum_type().size_of() == kind.size_of(), "the types differ in width");
    y.as_bytes_mut().copy_from_slice(x.as_bytes());
    Ok(y)
}

/// The number of elements, if a tensor may have that many.
pub fn volume(shape: &[usize]) -> TractResult<usize> {
    let bound = shape.iter().try_fold(1usize, |len, &dim| len.checked_mul(dim.max(1)));
    ensure!(
        bound.is_some_and(|len| len as u64 <= MAX_ELEMENTS),
        "it would make a tensor of the impossible shape {shape:?}"
    );
    Ok(shape.iter().product())
}

pub fn zeros(kind: DatumType, shape: &[usize]) -> TractResult<Tensor> {
    ensure!(kind.is_copy(), "it takes no tensor of {kind:?}");
    volume(shape)?;
    Tensor::zero_dt(kind, shape)
}

/// A shape of exactly `N` dimensions.
pub fn dims<const N: usize>(x: &Tensor, what: &str) -> TractResult<[usize; N]> {
    x.shape().try_into().ok().with_context(|| format!("its {what} must have {N} dimensions, not {:?}", x.shape()))
}

/// The number of elements before an axis, along it, and after it.
pub fn around(shape: &[usize], axis: usize) -> TractResult<[usize; 3]> {
    ensure!(axis < shape.len(), "axis {axis} is out of range for {} dimensions", shape.len());
    Ok([shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()])
}

pub fn with_len(shape: &[usize], axis: usize, len: usize) -> TVec<usize> {
    let mut shape = TVec::from(shape);
    shape[axis] = len;
    shape
}

/// A negative index counts from the end.
pub fn position(index: i64, len: usize) -> TractResult<usize> {
    let at = if index < 0 { index + len as i64 } else { index };
    ensure!((0..len as i64).contains(&at), "index {index} is out of range for a length of {len}");
    Ok(at as usize)
}

/// Fills `to` with the rows of `from` that `rows` lists. A row has `width` bytes.
fn copy_rows(from: &[u8], rows: &[usize], width: usize, to: &mut [u8]) {
    #[inline(always)]
    fn copy(from: &[u8], rows: &[usize], width: usize, to: &mut [u8]) {
        for (to, row) in to.chunks_exact_mut(width).zip(rows) {
            to.copy_from_slice(&from[row * width..][..width]);
        }
    }
    // A constant width makes each copy one instruction.
    match width {
        1 => copy(from, rows, 1, to),
        4 => copy(from, rows, 4, to),
        8 => copy(from, rows, 8, to),
        _ => copy(from, rows, width, to),
    }
}

/// A tensor of the given shape, made of rows of `width` elements of `x`.
pub fn gather(x: &Tensor, rows: &[usize], width: usize, shape: &[usize]) -> TractResult<Tensor> {
    let mut y = zeros(x.datum_type(), shape)?;
    if y.len() > 0 {
        copy_rows(x.as_bytes(), rows, width * x.datum_type().size_of(), y.as_bytes_mut());
    }
    Ok(y)
}

/// The slices of `x` at these positions along an axis.
pub fn take(x: &Tensor, axis: usize, positions: &[usize]) -> TractResult<Tensor> {
    let [_, len, inner] = around(x.shape(), axis)?;
    let mut y = zeros(x.datum_type(), &with_len(x.shape(), axis, positions.len()))?;
    if y.len() > 0 {
        let width = inner * x.datum_type().size_of();
        let blocks = y.as_bytes_mut().chunks_exact_mut(positions.len() * width);
        x.as_bytes().chunks_exact(len * width).zip(blocks).for_each(|(x, y)| copy_rows(x, positions, width, y));
    }
    Ok(y)
}
