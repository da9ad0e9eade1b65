//! How nodes use sites.

use super::einsum::Contraction;

/// How one node uses a site.
#[derive(Clone)]
pub struct Use {
    pub site: usize,
    pub form: Form,
    /// The node's input that is the weight.
    pub input: usize,
    /// The element type that the node computes in.
    pub data_type: i32,
    /// The stored tensor behind the weight.
    pub source: String,
}

#[derive(Clone)]
pub enum Form {
    /// ONNX Runtime's `FusedMatMul` too.
    MatMul,
    Gemm,
    Einsum(Contraction),
    /// With the shape of its window.
    Conv(Vec<usize>),
    Gather {
        columns: bool,
    },
    /// With the input's column for each of the matrix's, if `g_idx` has put them in another order.
    MatMulNBits(Option<Vec<i64>>),
    /// Between a `DynamicQuantizeLinear` and a cast to float, which lets it compute on that node's
    /// unrounded `input`, in units of its `scale`.
    MatMulInteger {
        input: String,
        scale: String,
    },
    /// With the length of the rows that it gives, which may include padding.
    GatherBlockQuantized(usize),
    /// An input of a node that stays whole, as a recurrent layer or a transposed convolution does.
    Operand {
        /// Of the tensor.
        shape: Vec<usize>,
        /// The tensor's axes as the matrix has them: those of its rows, then those of its columns.
        order: Vec<usize>,
    },
}
