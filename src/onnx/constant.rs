//! Following constants through the nodes that only rearrange them, without copying.

use super::builder::DOUBLE;
use super::proto::{Node, Tensor};
use super::tensor::{FLOAT, FLOAT16, INT32, INT64, float_type};
use bytes::Bytes;
use half::{bf16, f16};
use std::collections::HashMap;
use std::rc::Rc;
use tract_quant_kernels::{FloatMatrix, FloatType, QuantizedMatrix, Scales};

/// The constants that a node can see, by the names of their values.
pub type Scope = HashMap<String, Constant>;

/// A strided view of a stored tensor.
#[derive(Clone)]
pub struct Constant {
    pub stored: Rc<Stored>,
    /// The length and stride of each axis.
    pub axes: Vec<(usize, usize)>,
    /// The element type after any casts.
    pub data_type: i32,
}

pub struct Stored {
    pub name: String,
    pub shape: Vec<usize>,
    pub data: Data,
    pub overridable: bool,
}

pub enum Data {
    Plain(i32, Bytes),
    /// What one of this crate's functions decodes.
    Blocks(QuantizedMatrix),
    Dequantized(Box<Dequantized>),
}

/// `(codes - zeros) * scales`, as `DequantizeLinear` has it.
pub struct Dequantized {
    pub codes: Constant,
    /// Without them, 1.
    pub scales: Option<Constant>,
    /// Without them, 0.
    pub zeros: Option<Constant>,
    pub axis: usize,
    /// The codes along `axis` that share a scale. With 0, each index there has one for all the others.
    pub block: usize,
}

impl Constant {
    pub fn new(stored: Stored, data_type: i32) -> Constant {
        Constant { axes: row_major(&stored.shape), stored: Rc::new(stored), data_type }
    }

    pub fn of_tensor(name: &str, tensor: &Tensor, overridable: bool) -> Option<Constant> {
        let shape = tensor.dims.iter().map(|&dim| dim as usize).collect();
        let data = Data::Plain(tensor.data_type, tensor.raw_data.clone()?);
        tensor.expected_bytes().ok()??;
        Some(Constant::new(Stored { name: name.to_owned(), shape, data, overridable }, tensor.data_type))
    }

    /// The node's output, if that is a view of a constant.
    pub fn of_node(node: &Node, scope: &Scope) -> Option<Constant> {
        let name = node.output.first()?;
        if node.standard_op() == "Constant" {
            if let Some(ints) = node.attribute("value_ints") {
                let bytes: Vec<u8> = ints.ints.iter().flat_map(|value| value.to_le_bytes()).collect();
                return Constant::of_tensor(
                    name,
                    &Tensor::new(name, INT64, &[ints.ints.len()], Some(bytes.into())),
                    false,
                );
            }
            return Constant::of_tensor(name, node.attribute("value")?.t.as_ref()?, false);
        }
        let input = scope.get(node.input(0))?;
        let axes = match node.standard_op() {
            "Identity" => return Some(input.clone()),
            "Cast" => return input.cast(node.int("to", 0) as i32),
            "Transpose" => {
                let rank = input.axes.len() as i64;
                let order = node.attribute("perm").map_or_else(|| (0..rank).rev().collect(), |perm| perm.ints.clone());
                let valid = order.len() == input.axes.len() && is_permutation(&order);
                valid.then(|| order.iter().map(|&axis| input.axes[axis as usize]).collect())?
            }
            "Expand" => input.expanded(&scope.get(node.input(1))?.ints()?)?,
            "Reshape" => input.reshaped(&scope.get(node.input(1))?.ints()?)?,
            _ => return None,
        };
        Some(Constant { axes, ..input.clone() })
    }

    fn cast(&self, to: i32) -> Option<Constant> {
        let copied = |bytes: Vec<u8>| {
            let Stored { name, shape, overridable, .. } = &*self.stored;
            let (name, shape, data) = (name.clone(), shape.clone(), Data::Plain(to, bytes.into()));
            let stored = Rc::new(Stored { name, shape, data, overridable: *overridable });
            Some(Constant { stored, axes: self.axes.clone(), data_type: to })
        };
        // This is how a shape is written before opset 9.
        if let (Data::Plain(DOUBLE, bytes), INT64) = (&self.stored.data, to) {
            return copied(
                bytes.as_chunks().0.iter().flat_map(|&x| (f64::from_le_bytes(x) as i64).to_le_bytes()).collect(),
            );
        }
        let (_, kind) = (float_type(self.data_type)?, float_type(to)?);
        let own = match &self.stored.data {
            Data::Plain(own, bytes) if *own != to && kind != FloatType::F32 => {
                return copied(rounded(bytes, float_type(*own)?, kind));
            }
            Data::Plain(own, _) => *own,
            Data::Blocks(_) => FLOAT,
            Data::Dequantized(weight) => weight.scales.as_ref().map_or(FLOAT, |scales| scales.data_type),
        };
        // Blocks may serve a product in a narrower type, whose result is rounded more than they would be.
        // A second cast would make that rounding of theirs show.
        [own, FLOAT, to].contains(&self.data_type).then(|| Constant { data_type: to, ..self.clone() })
    }

    fn expanded(&self, shape: &[i64]) -> Option<Vec<(usize, usize)>> {
        let axis = |(&(len, stride), &to): (&(usize, usize), &i64)| match usize::try_from(to).ok()? {
            to if to == len => Some((len, stride)),
            to => (len == 1 && to <= 1 << 28).then_some((to, 0)),
        };
        (shape.len() == 2 && self.axes.len() == 2).then(|| self.axes.iter().zip(shape).map(axis).collect())?
    }

    /// Whether it repeats what is stored along this axis.
    pub fn repeats(&self, axis: usize) -> bool {
        matches!(self.axes.get(axis), Some((2.., 0)))
    }

    /// The first column of a matrix that has `rows` rows of one value each, as a constant of its own.
    pub fn column(&self, rows: usize) -> Option<Constant> {
        let (&[(len, stride), (width, _)], Data::Plain(data_type, bytes)) = (&self.axes[..], &self.stored.data) else {
            return None;
        };
        if len != rows || (width > 1 && !self.repeats(1)) || self.stored.overridable {
            return None;
        }
        let size = bytes.len().checked_div(self.stored.shape.iter().product()).filter(|&size| size > 0)?;
        let column: Vec<u8> = (0..rows).flat_map(|row| &bytes[row * stride * size..][..size]).copied().collect();
        let (name, data) = (self.stored.name.clone(), Data::Plain(*data_type, column.into()));
        Some(Constant::new(Stored { name, shape: vec![rows, 1], data, overridable: false }, self.data_type))
    }

    fn reshaped(&self, spec: &[i64]) -> Option<Vec<(usize, usize)>> {
        let dim = |(axis, &dim): (usize, &i64)| match dim {
            0 => self.axes.get(axis).map(|axis| axis.0),
            -1 => Some(1),
            _ => usize::try_from(dim).ok(),
        };
        let mut shape: Vec<usize> = spec.iter().enumerate().map(dim).collect::<Option<_>>()?;
        let volume = |shape: &[usize]| shape.iter().try_fold(1usize, |total, &dim| total.checked_mul(dim));
        if let Some(free) = spec.iter().position(|&dim| dim == -1) {
            shape[free] = self.len().checked_div(volume(&shape)?)?;
        }
        (is_row_major(&self.axes) && volume(&shape)? == self.len()).then(|| row_major(&shape))
    }

    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.0).collect()
    }

    pub fn len(&self) -> usize {
        self.axes.iter().map(|axis| axis.0).product()
    }

    /// The stored type and bytes, if this view has them in order and nobody can override them.
    pub fn plain(&self) -> Option<(i32, &Bytes)> {
        match &self.stored.data {
            Data::Plain(data_type, bytes) if is_row_major(&self.axes) && !self.stored.overridable => {
                Some((*data_type, bytes))
            }
            _ => None,
        }
    }

    pub fn ints(&self) -> Option<Vec<i64>> {
        match self.plain()? {
            (INT64, bytes) => Some(bytes.as_chunks().0.iter().map(|&value| i64::from_le_bytes(value)).collect()),
            (INT32, bytes) => Some(bytes.as_chunks().0.iter().map(|&value| i32::from_le_bytes(value).into()).collect()),
            _ => None,
        }
    }

    pub fn floats(&self) -> Option<Scales> {
        match self.plain()? {
            (FLOAT, bytes) => Some(Scales::F32(bytes.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x)).collect())),
            (FLOAT16, bytes) => Some(Scales::F16(bytes.as_chunks().0.iter().map(|&x| f16::from_le_bytes(x)).collect())),
            _ => None,
        }
    }

    /// Where the elements along these axes are stored, with the last axis running fastest.
    pub fn offsets(&self, axes: &[usize]) -> Vec<usize> {
        let extend = |outer: Vec<usize>, &axis: &usize| {
            let (len, stride) = self.axes[axis];
            outer.into_iter().flat_map(|start| (0..len).map(move |index| start + index * stride)).collect()
        };
        axes.iter().fold(vec![0], extend)
    }

    /// The float matrix whose rows run over the axes `rows`, and whose columns over `cols`.
    pub fn matrix(&self, rows: &[usize], cols: &[usize]) -> Option<FloatMatrix> {
        let Data::Plain(data_type, bytes) = &self.stored.data else { return None };
        let [rows, cols] = [rows, cols].map(|axes| axes.iter().map(|&axis| self.axes[axis]).collect::<Vec<_>>());
        Some(FloatMatrix::new(bytes.clone(), float_type(*data_type)?, &rows, &cols))
    }
}

/// A list that a node has as an attribute in early opsets, and as a constant input in later ones.
pub fn listed_ints(node: &Node, scope: &Scope, name: &str, input: usize) -> Option<Vec<i64>> {
    node.ints(name).map(Vec::from).or_else(|| scope.get(node.input(input))?.ints())
}

/// Floats of one type as floats of a 16-bit one.
fn rounded(bytes: &[u8], from: FloatType, to: FloatType) -> Vec<u8> {
    let value = |x: &[u8]| match from {
        FloatType::F32 => f32::from_le_bytes([x[0], x[1], x[2], x[3]]),
        FloatType::F16 => f16::from_le_bytes([x[0], x[1]]).to_f32(),
        FloatType::Bf16 => bf16::from_le_bytes([x[0], x[1]]).to_f32(),
    };
    let round = |x| if to == FloatType::F16 { f16::from_f32(x).to_le_bytes() } else { bf16::from_f32(x).to_le_bytes() };
    bytes.chunks_exact(from.size()).map(value).flat_map(round).collect()
}

pub fn is_permutation(order: &[i64]) -> bool {
    (0..order.len() as i64).all(|axis| order.contains(&axis))
}

fn row_major(shape: &[usize]) -> Vec<(usize, usize)> {
    (0..shape.len())
        .map(|axis| (shape[axis], shape[axis + 1..].iter().fold(1, |a: usize, &b| a.saturating_mul(b))))
        .collect()
}

pub fn is_row_major(axes: &[(usize, usize)]) -> bool {
    let shape: Vec<usize> = axes.iter().map(|axis| axis.0).collect();
    axes.iter().zip(row_major(&shape)).all(|(axis, expected)| axis.0 == 1 || *axis == expected)
}
