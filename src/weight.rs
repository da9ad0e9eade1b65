//! A weight as the graph's ops hold it, before and after packing.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use tract_quant_kernels::{BLOCK, FloatMatrix, Kernel, Packed, Precision, QuantizedMatrix};

/// How this crate's ops do their arithmetic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Arithmetic {
    pub kernel: Kernel,
    /// Whether to keep all activations in float, rather than round them to int8.
    pub float_activations: bool,
}

#[derive(Clone, Debug)]
pub enum Values {
    Float(FloatMatrix),
    Blocks(QuantizedMatrix),
    /// One matrix for each group, with nothing else kept.
    Packed(Arc<[Packed]>),
}

/// An `[outputs, inputs]` matrix, shared by all the ops that use it.
pub struct Weight {
    /// The index of the site that it stands for.
    pub site: usize,
    /// A convolution's groups, each of which owns a run of rows.
    pub groups: usize,
    pub values: Values,
    packed: Mutex<Option<(Arithmetic, Arc<[Packed]>)>>,
}

impl Weight {
    pub fn new(site: usize, groups: usize, values: Values) -> Arc<Weight> {
        Arc::new(Weight { site, groups, values, packed: Mutex::default() })
    }

    /// The same site with other values.
    pub fn with(&self, values: Values) -> Arc<Weight> {
        Weight::new(self.site, self.groups, values)
    }

    pub fn rows(&self) -> usize {
        match &self.values {
            Values::Float(matrix) => matrix.rows(),
            Values::Blocks(matrix) => matrix.rows,
            Values::Packed(groups) => groups[0].rows() * groups.len(),
        }
    }

    pub fn cols(&self) -> usize {
        match &self.values {
            Values::Float(matrix) => matrix.cols(),
            Values::Blocks(matrix) => matrix.cols,
            Values::Packed(groups) => groups[0].cols(),
        }
    }

    pub fn as_float(&self) -> Option<&FloatMatrix> {
        match &self.values {
            Values::Float(matrix) => Some(matrix),
            _ => None,
        }
    }

    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        match &self.values {
            Values::Float(matrix) => matrix.read_rows(row..row + 1, out),
            Values::Blocks(matrix) => matrix.read_rows(row..row + 1, out),
            Values::Packed(groups) => groups[row / groups[0].rows()].read_row(row % groups[0].rows(), out),
        }
    }

    /// The panels of each group. They are packed once, for whichever user asks first.
    pub fn packed(&self, arithmetic: Arithmetic) -> Arc<[Packed]> {
        let mut cache = self.packed.lock().unwrap_or_else(PoisonError::into_inner);
        match &*cache {
            Some((cached, groups)) if *cached == arithmetic => groups.clone(),
            _ => cache.insert((arithmetic, self.pack(arithmetic))).1.clone(),
        }
    }

    /// The panels, if a product has asked for them.
    pub fn already_packed(&self) -> Option<Arc<[Packed]>> {
        self.packed.lock().unwrap_or_else(PoisonError::into_inner).as_ref().map(|cache| cache.1.clone())
    }

    fn pack(&self, Arithmetic { kernel, float_activations }: Arithmetic) -> Arc<[Packed]> {
        let len = self.rows() / self.groups;
        let groups = (0..self.groups).map(|group| group * len..(group + 1) * len);
        match &self.values {
            Values::Packed(groups) => groups.clone(),
            Values::Float(matrix) => groups.map(|rows| Packed::float(kernel, matrix, rows)).collect(),
            Values::Blocks(matrix) if matrix.block.is_multiple_of(BLOCK) => {
                let activations = if float_activations { Precision::Float } else { matrix.activations };
                groups.map(|rows| Packed::quantized(kernel, matrix, rows, activations)).collect()
            }
            Values::Blocks(matrix) => {
                let mut values = vec![0.0; matrix.rows * matrix.cols];
                matrix.read_rows(0..matrix.rows, &mut values);
                let matrix = FloatMatrix::from_rows(&values, matrix.cols);
                groups.map(|rows| Packed::float(kernel, &matrix, rows)).collect()
            }
        }
    }
}

/// tract compares ops all through its optimizer, so weights compare by identity.
impl PartialEq for Weight {
    fn eq(&self, other: &Weight) -> bool {
        std::ptr::eq(self, other)
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.values.fmt(f)
    }
}
