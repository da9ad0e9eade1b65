//! A weight as the graph's ops hold it, before and after packing.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use tract_quant_kernels::{FloatMatrix, FloatType, Kernel, Packed, Precision, QuantizedMatrix};

/// How this crate's ops do their arithmetic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Arithmetic {
    pub kernel: Kernel,
    /// Whether to keep all activations in float, rather than round them to int8.
    pub float_activations: bool,
    /// Whether float weights are packed anew for each use, so that memory never holds them all.
    pub frugal: bool,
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
    packed: Mutex<Option<Panels>>,
}

struct Panels {
    arithmetic: Arithmetic,
    groups: Weak<[Packed]>,
    _kept: Option<Arc<[Packed]>>,
}

impl Weight {
    pub fn new(site: usize, groups: usize, values: Values) -> Arc<Weight> {
        Arc::new(Weight { site, groups, values, packed: Mutex::default() })
    }

    /// A weight with a shape and no values, for a graph whose real one is elsewhere.
    pub fn stand_in(site: usize, groups: usize, rows: usize, cols: usize) -> Arc<Weight> {
        Weight::new(
            site,
            groups,
            Values::Float(FloatMatrix::new(Default::default(), FloatType::F32, &[(rows, 0)], &[(cols, 0)])),
        )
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
        let found =
            cache.as_ref().filter(|panels| panels.arithmetic == arithmetic).and_then(|panels| panels.groups.upgrade());
        found.unwrap_or_else(|| {
            let (groups, fleeting) = (self.pack(arithmetic), arithmetic.frugal && self.as_float().is_some());
            *cache = Some(Panels {
                arithmetic,
                groups: Arc::downgrade(&groups),
                _kept: (!fleeting).then(|| groups.clone()),
            });
            groups
        })
    }

    /// The panels, if a product has asked for them.
    pub fn already_packed(&self) -> Option<Arc<[Packed]>> {
        self.packed.lock().unwrap_or_else(PoisonError::into_inner).as_ref()?.groups.upgrade()
    }

    fn pack(&self, Arithmetic { kernel, float_activations, .. }: Arithmetic) -> Arc<[Packed]> {
        let len = self.rows() / self.groups;
        let groups = (0..self.groups).map(|group| group * len..(group + 1) * len);
        match &self.values {
            Values::Packed(groups) => groups.clone(),
            Values::Float(matrix) => groups.map(|rows| Packed::float(kernel, matrix, rows)).collect(),
            Values::Blocks(matrix) => {
                let activations = if float_activations { Precision::Float } else { matrix.activations };
                groups.map(|rows| Packed::quantized(kernel, matrix, rows, activations)).collect()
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
