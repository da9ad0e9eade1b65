//! Sites: the constant weights of a graph, each seen once as a matrix, whoever uses it.

use crate::encode::{Granularity, Scheme, is_ggml};
use crate::weight::{Values, Weight};
use serde::Serialize;
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use tract_quant_kernels::{Bits, FloatMatrix, FloatType, QuantizedMatrix};

/// Why a weight is not in the smallest format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "String")]
#[non_exhaustive]
pub enum Reason {
    AlreadyQuantized,
    Depthwise,
    /// In several groups.
    TransposedConv,
    /// A vector, or a stack of matrices.
    NotAMatrix,
    /// GGUF cannot pad a row.
    PartialBlocks,
    /// Integers, or floats of 64 bits.
    OtherType,
    /// Of a type that `f32` cannot hold, or that nothing here reads.
    Unconverted,
    /// Also a graph input, which a caller may replace.
    Overridable,
    NotFinite,
    TooLarge,
    TooSmall,
    NotLearned,
    /// Padding to whole blocks would save nothing.
    TooNarrow,
    /// The float values stay in the file for another use.
    OtherUses,
    Requested,
    /// The model's output suffers too much otherwise.
    Sensitive,
    /// The model cannot be run, so nothing shows that fewer bits are safe.
    Unchecked,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Reason::AlreadyQuantized => "already quantized",
            Reason::Depthwise => "depthwise convolution",
            Reason::TransposedConv => "grouped transposed convolution",
            Reason::NotAMatrix => "a vector or a batch, not one matrix",
            Reason::PartialBlocks => "its rows are not whole blocks of 32",
            Reason::OtherType => "not f32, f16 or bf16, and converted to f32",
            Reason::Unconverted => "cannot be converted to f32, and is copied as it is",
            Reason::Overridable => "also a graph input, which callers may override",
            Reason::NotFinite => "holds NaN or infinity",
            Reason::TooLarge => "values overflow an f16 scale",
            Reason::TooSmall => "values underflow an f16 scale",
            Reason::NotLearned => "looks computed, not learned",
            Reason::TooNarrow => "too narrow for blocks to save space",
            Reason::OtherUses => "also needed in float",
            Reason::Requested => "requested",
            Reason::Sensitive => "the output is sensitive to it",
            Reason::Unchecked => "the model could not be run to check it",
        })
    }
}

impl From<Reason> for String {
    fn from(reason: Reason) -> String {
        reason.to_string()
    }
}

#[derive(Clone, Debug)]
pub struct Site {
    pub name: String,
    /// The kinds of op that use it.
    pub ops: Vec<&'static str>,
    /// The names of the nodes that use it.
    pub users: Vec<String>,
    /// As the model stores it.
    pub shape: Vec<usize>,
    /// In the file, counting every copy.
    pub bytes: usize,
    pub float_type: FloatType,
    /// `None` where no op of this crate can stand in for its users.
    pub weight: Option<Arc<Weight>>,
    /// What the graph alone says against quantizing it.
    pub reason: Option<Reason>,
}

impl Site {
    /// A weight that stays with tract's own ops.
    pub fn skipped(name: &str, shape: Vec<usize>, float_type: FloatType, reason: Reason) -> Site {
        let bytes = shape.iter().product::<usize>() * float_type.size();
        let name = name.to_owned();
        Site { name, ops: vec![], users: vec![], shape, bytes, float_type, weight: None, reason: Some(reason) }
    }

    pub fn as_float(&self) -> Option<&FloatMatrix> {
        self.weight.as_ref()?.as_float()
    }

    /// The name of the format that it has now.
    pub fn format_name(&self) -> String {
        match self.weight.as_ref().map(|weight| &weight.values) {
            Some(Values::Blocks(matrix)) => match (is_ggml(matrix), matrix.bits) {
                (true, Bits::Four) => "q4_0".into(),
                (true, Bits::Eight) => "q8_0".into(),
                (false, bits) => {
                    let granularity = if matrix.blocks_per_row() == 1 {
                        Granularity::Channel
                    } else {
                        Granularity::Block(matrix.block)
                    };
                    Scheme { bits, granularity, symmetric: matrix.zero_points.is_none(), percentile: None }.to_string()
                }
            },
            _ => format!("{:?}", self.float_type).to_lowercase(),
        }
    }
}

/// Collects sites, merging those whose matrices are equal.
#[derive(Default)]
pub struct Sites {
    list: Vec<Site>,
    /// Float sites by shape, groups, and the bits of their first few weights.
    floats: HashMap<([usize; 3], [u32; 16]), Vec<usize>>,
    /// The sites that are views of each stored tensor.
    by_name: HashMap<String, Vec<usize>>,
    /// Weights that were found in this crate's own ops, and their sites.
    adopted: Vec<(Arc<Weight>, usize)>,
}

impl Sites {
    /// The site of `matrix`, which is a view of the tensor called `name`.
    pub fn float(&mut self, name: &str, shape: Vec<usize>, groups: usize, matrix: FloatMatrix) -> usize {
        let (rows, cols) = (matrix.rows(), matrix.cols());
        let mut start = [0.0; 16];
        matrix.left(start.len()).read_rows(0..1, &mut start);
        let alike = self.floats.entry(([rows, cols, groups], start.map(f32::to_bits))).or_default();
        let (float_type, bytes) = (matrix.kind(), rows * cols * matrix.kind().size());
        let twin = alike.iter().copied().find(|&site| self.list[site].as_float().is_some_and(|m| equal(m, &matrix)));
        let site = twin.unwrap_or_else(|| {
            let (name, weight) = (name.to_owned(), Some(Weight::new(self.list.len(), groups, Values::Float(matrix))));
            alike.push(self.list.len());
            self.list.push(Site {
                name,
                ops: vec![],
                users: vec![],
                shape,
                bytes: 0,
                float_type,
                weight,
                reason: None,
            });
            self.list.len() - 1
        });
        let views = self.by_name.entry(name.to_owned()).or_default();
        if !views.contains(&site) {
            views.push(site);
            self.list[site].bytes += bytes;
        }
        site
    }

    /// The site of a quantized matrix that is stored under `name`.
    pub fn quantized(&mut self, name: &str, groups: usize, matrix: QuantizedMatrix) -> usize {
        let same = |site: &Site| {
            site.weight
                .as_ref()
                .is_some_and(|w| w.groups == groups && matches!(&w.values, Values::Blocks(m) if *m == matrix))
        };
        let views = self.by_name.entry(name.to_owned()).or_default();
        if let Some(&site) = views.iter().find(|&&site| same(&self.list[site])) {
            return site;
        }
        let index = self.list.len();
        views.push(index);
        let site = Site::skipped(name, vec![matrix.rows, matrix.cols], FloatType::F32, Reason::AlreadyQuantized);
        let bytes = matrix.stored_bytes();
        self.list.push(Site { bytes, weight: Some(Weight::new(index, groups, Values::Blocks(matrix))), ..site });
        index
    }

    pub fn skipped(&mut self, site: Site) -> usize {
        let views = self.by_name.entry(site.name.clone()).or_default();
        views.iter().copied().find(|&known| self.list[known].weight.is_none()).unwrap_or_else(|| {
            views.push(self.list.len());
            self.list.push(site);
            self.list.len() - 1
        })
    }

    /// Takes in a weight that one of this crate's ops holds, and returns it as a site of this list.
    pub fn adopt(&mut self, weight: &Arc<Weight>, op: &'static str, node: &str) -> Arc<Weight> {
        let known = self.adopted.iter().find(|(known, _)| Arc::ptr_eq(known, weight)).map(|known| known.1);
        let site = known.unwrap_or_else(|| {
            let (site, shape) = (self.list.len(), vec![weight.rows(), weight.cols()]);
            let mut adopted = Site::skipped(node, shape, FloatType::F32, Reason::AlreadyQuantized);
            adopted.weight = Some(Weight::new(site, weight.groups, weight.values.clone()));
            match &weight.values {
                Values::Float(_) => adopted.reason = None,
                Values::Blocks(matrix) => adopted.bytes = matrix.stored_bytes(),
                Values::Packed(groups) => adopted.bytes = groups.iter().map(|packed| packed.byte_len()).sum(),
            }
            self.list.push(adopted);
            self.adopted.push((weight.clone(), site));
            site
        });
        self.add_user(site, op, node).weight.clone().expect("it was given a weight")
    }

    pub fn add_user(&mut self, site: usize, op: &'static str, node: &str) -> &mut Site {
        let site = &mut self.list[site];
        if !site.ops.contains(&op) {
            site.ops.push(op);
        }
        site.users.push(node.to_owned());
        site
    }

    pub fn into_list(self) -> Vec<Site> {
        self.list
    }
}

fn equal(a: &FloatMatrix, b: &FloatMatrix) -> bool {
    const RUN: usize = 64;
    let [mut x, mut y] = [(); 2].map(|()| vec![0.0f32; RUN * a.cols()]);
    (0..a.rows()).step_by(RUN).all(|first| {
        let rows = first..a.rows().min(first + RUN);
        let len = rows.len() * a.cols();
        a.read_rows(rows.clone(), &mut x[..len]);
        b.read_rows(rows, &mut y[..len]);
        x[..len].iter().zip(&y).fold(true, |same, (x, y)| same & (x.to_bits() == y.to_bits()))
    })
}
