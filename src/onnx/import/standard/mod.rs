//! The standard ops that compute on values, and the simple ones of other domains.

mod activations;
mod build;
mod features;
mod images;
mod indexing;
mod losses;
mod norms;
mod pools;
mod products;
mod quantized;
mod random;
mod reductions;
mod signal;
pub mod window;

use super::entry::{Entry, MANY, op};
use crate::ops::standard::Function;
use build::{by_tract, by_tract_in_f32, in_place};

const ML: &str = "ai.onnx.ml";

const AUTO_PAD: &str = "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER|";
const AXIS: &[&str] = &["axis"];
const ALPHA: &[&str] = &["alpha"];
const CONV: &[&str] = &[AUTO_PAD, "dilations", "group", "kernel_shape", "pads", "strides"];
const GRID_SAMPLE: &[&str] =
    &["align_corners", "mode=nearest|linear|bilinear|cubic|bicubic", "padding_mode=zeros|border|reflection"];
const NORM: &[&str] = &["axis", "epsilon", "stash_type"];
const POST_TRANSFORM: &str = "post_transform=NONE|SOFTMAX|LOGISTIC";
const SCATTER: &str = "reduction=none|add|mul|max|min";

const fn tract(op_type: &'static str) -> Entry {
    op(op_type, by_tract)
}

const fn reduction(op_type: &'static str) -> Entry {
    op(op_type, reductions::reduction).inputs(1, 2).attributes(&["axes", "keepdims", "noop_with_empty_axes"])
}

const fn position(op_type: &'static str) -> Entry {
    op(op_type, reductions::position).attributes(&["axis", "keepdims", "select_last_index"])
}

const fn cumulative(op_type: &'static str) -> Entry {
    op(op_type, reductions::cumulative).inputs(2, 2).attributes(&["exclusive", "reverse"])
}

const fn cosine_window(op_type: &'static str) -> Entry {
    op(op_type, signal::window).since(17).attributes(&["output_datatype", "periodic"])
}

const fn loss(op_type: &'static str) -> Entry {
    op(op_type, losses::loss).since(12).inputs(2, 3).attributes(&["ignore_index", "reduction=none|sum|mean"])
}

/// A quantized op of ONNX Runtime's with one operand.
const fn through_floats(op_type: &'static str) -> Entry {
    op(op_type, quantized::through_floats).microsoft().inputs(2, 5)
}

#[rustfmt::skip]
pub const OPS: &[Entry] = &[
    // Functions of each element.
    tract("Abs"), tract("Acos"), tract("Acosh"), tract("Asin"), tract("Asinh"), tract("Atan"), tract("Atanh"),
    tract("BitwiseNot"), tract("Ceil"), tract("Cos"), tract("Cosh"), tract("Erf"), tract("Exp"), tract("Floor"),
    tract("HardSwish"), tract("IsNaN"), tract("Log"), tract("Neg"), tract("Reciprocal"), tract("Relu"), tract("Round"),
    tract("Sigmoid"), tract("Sign"), tract("Sin"), tract("Sinh"), tract("Softsign"), tract("Sqrt"), tract("Tan"),
    tract("Tanh"),
    op("Expm1", |w| in_place(w, Function::Expm1)).since(29),
    op("Log1p", |w| in_place(w, Function::Log1p)).since(29),
    op("Mish", by_tract_in_f32),
    op("Softplus", by_tract_in_f32),
    op("Celu", by_tract_in_f32).attributes(ALPHA),
    op("Elu", by_tract_in_f32).attributes(ALPHA),
    op("Selu", by_tract_in_f32).attributes(&["alpha", "gamma"]),
    tract("LeakyRelu").attributes(ALPHA),
    tract("Swish").attributes(ALPHA),
    tract("ThresholdedRelu").attributes(ALPHA),
    tract("HardSigmoid").attributes(&["alpha", "beta"]),
    tract("ParametricSoftplus").attributes(&["alpha", "beta"]),
    tract("ScaledTanh").attributes(&["alpha", "beta"]),
    tract("Shrink").attributes(&["bias", "lambd"]),
    tract("IsInf").attributes(&["detect_negative", "detect_positive"]),
    tract("Gelu").attributes(&["approximate=none|tanh"]),
    tract("Dropout").inputs(1, 3).outputs(2).attributes(&["is_test", "ratio", "seed"]),
    op("BitCast", activations::bit_cast).since(26).attributes(&["to"]),
    op("Clip", activations::clip).until(10).attributes(&["min", "max"]),
    op("Clip", activations::clip).since(11).inputs(1, 3),
    op("PRelu", activations::prelu).inputs(2, 2),
    op("GeGLU", activations::gated).since(29).inputs(2, 2).attributes(&["approximate=none|tanh"]),
    op("SwiGLU", activations::gated).since(28).inputs(2, 2).attributes(ALPHA),
    op("Gelu", activations::biased_gelu).microsoft(),
    op("BiasGelu", activations::biased_gelu).microsoft().inputs(2, 2),
    op("FastGelu", activations::biased_gelu).microsoft().inputs(1, 2),
    op("QuickGelu", activations::quick_gelu).microsoft().attributes(ALPHA),

    // Reductions.
    reduction("ReduceL1"), reduction("ReduceL2"), reduction("ReduceLogSum"), reduction("ReduceLogSumExp"),
    reduction("ReduceMax"), reduction("ReduceMean"), reduction("ReduceMin"), reduction("ReduceProd"),
    reduction("ReduceSum"), reduction("ReduceSumSquare"),
    position("ArgMax"), position("ArgMin"),
    cumulative("CumSum").since(11), cumulative("CumProd").since(26),
    op("Softmax", reductions::softmax).attributes(AXIS),
    op("LogSoftmax", reductions::softmax).attributes(AXIS),
    op("Hardmax", reductions::hardmax).attributes(AXIS),
    loss("NegativeLogLikelihoodLoss"), loss("SoftmaxCrossEntropyLoss").outputs(2),

    // Norms. ONNX Runtime's optimizer writes the first two in the standard domain, whatever its version.
    op("LayerNormalization", norms::layer).inputs(2, 3).outputs(3).attributes(NORM),
    op("SimplifiedLayerNormalization", norms::root_mean_square).inputs(2, 2).outputs(2).attributes(NORM),
    op("SimplifiedLayerNormalization", norms::root_mean_square).microsoft().inputs(2, 2).outputs(2).attributes(NORM),
    op("RMSNormalization", norms::root_mean_square).inputs(2, 2).attributes(NORM),
    op("BatchNormalization", norms::batch).inputs(5, 5).outputs(3)
        .attributes(&["epsilon", "is_test", "momentum", "spatial", "training_mode"]),
    op("InstanceNormalization", norms::instance).inputs(3, 3).attributes(&["epsilon"]),
    tract("GroupNormalization").inputs(3, 3).attributes(&["epsilon", "num_groups", "stash_type"]),
    op("LpNormalization", by_tract_in_f32).attributes(&["axis", "p=1|2"]),
    op("MeanVarianceNormalization", norms::mean_variance).attributes(&["axes", "epsilon"]),
    op("LRN", pools::local_response).attributes(&["alpha", "beta", "bias", "size"]),

    // Pools.
    op("AveragePool", pools::average)
        .attributes(&[AUTO_PAD, "ceil_mode", "count_include_pad", "dilations", "kernel_shape", "pads", "strides"]),
    op("MaxPool", pools::max).outputs(2)
        .attributes(&[AUTO_PAD, "ceil_mode", "dilations", "kernel_shape", "pads", "storage_order=0|1", "strides"]),
    op("LpPool", pools::lp).attributes(&[AUTO_PAD, "ceil_mode", "dilations", "kernel_shape", "p", "pads", "strides"]),
    op("GlobalAveragePool", pools::global_average),
    op("GlobalMaxPool", pools::global_max),
    op("GlobalLpPool", pools::global_lp).attributes(&["p"]),
    op("MaxUnpool", pools::max_unpool).inputs(2, 3).attributes(&["kernel_shape", "pads", "strides"]),
    op("Col2Im", pools::col2im).since(18).inputs(3, 3).attributes(&["dilations", "pads", "strides"]),

    // Products.
    op("MatMul", products::matmul).inputs(2, 2),
    op("Gemm", products::gemm).inputs(2, 3).attributes(&["alpha", "beta", "broadcast", "transA", "transB"]),
    op("Einsum", products::einsum).inputs(1, MANY).attributes(&["equation"]),
    op("Conv", products::conv).inputs(2, 3).attributes(CONV),
    op("ConvTranspose", products::conv_transpose).inputs(2, 3).attributes(&[
        AUTO_PAD, "dilations", "group", "kernel_shape", "output_padding", "output_shape", "pads", "strides",
    ]),
    op("CausalConvWithState", products::causal_conv).since(27).inputs(2, 4).outputs(2)
        .attributes(&["activation=none|silu|swish", "dilation"]),
    op("LinearAttention", products::linear_attention).since(27).inputs(3, 6).outputs(2).attributes(&[
        "chunk_size", "kv_num_heads", "q_num_heads", "scale", "update_rule=linear|gated|delta|gated_delta",
        "v_num_heads=0",
    ]),
    op("Det", products::det),

    // Images.
    op("Upsample", images::resize).since(7).inputs(1, 2).attributes(&["mode=nearest|linear|bilinear", "scales"]),
    op("Resize", images::resize).since(10).until(10).inputs(2, 2).attributes(&["mode=nearest|linear"]),
    op("Resize", images::resize).since(11).inputs(1, 4).attributes(&[
        "antialias", "axes", "cubic_coeff_a", "exclude_outside", "extrapolation_value", "mode=nearest|linear|cubic",
        "coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|asymmetric|\
         tf_half_pixel_for_nn|tf_crop_and_resize",
        "keep_aspect_ratio_policy=stretch|not_larger|not_smaller",
        "nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil",
    ]),
    op("GridSample", images::grid_sample).since(16).inputs(2, 2).attributes(GRID_SAMPLE),
    op("GridSample", images::grid_sample).microsoft().inputs(2, 2).attributes(GRID_SAMPLE),
    op("AffineGrid", images::affine_grid).since(20).inputs(2, 2).attributes(&["align_corners"]),
    op("DeformConv", images::deform_conv).since(19).inputs(3, 5)
        .attributes(&["dilations", "group", "kernel_shape", "offset_group", "pads", "strides"]),
    op("RoiAlign", images::roi_align).since(10).inputs(3, 3).attributes(&[
        "coordinate_transformation_mode=half_pixel|output_half_pixel", "mode=avg|max", "output_height", "output_width",
        "sampling_ratio", "spatial_scale",
    ]),
    op("MaxRoiPool", images::max_roi_pool).inputs(2, 2).attributes(&["pooled_shape", "spatial_scale"]),
    op("ImageScaler", images::scale_pixels).attributes(&["bias", "scale"]),
    op("NonMaxSuppression", images::non_max_suppression).inputs(2, 5).attributes(&["center_point_box=0|1"]),
    op("DepthToSpace", images::move_blocks).attributes(&["blocksize", "mode=DCR|CRD"]),
    op("SpaceToDepth", images::move_blocks).attributes(&["blocksize", "mode=DCR|CRD"]),
    op("CenterCropPad", images::center_crop_pad).since(18).inputs(2, 2).attributes(&["axes"]),

    // Picking and placing.
    op("GatherElements", indexing::elements).inputs(2, 2).attributes(AXIS),
    op("GatherND", indexing::gather_nd).inputs(2, 2).attributes(&["batch_dims"]),
    op("Scatter", indexing::elements).inputs(3, 3).attributes(AXIS),
    op("ScatterElements", indexing::elements).inputs(3, 3).attributes(&["axis", SCATTER]),
    tract("ScatterND").inputs(3, 3).attributes(&[SCATTER]),
    op("TensorScatter", indexing::tensor_scatter).since(24).inputs(2, 3).attributes(&["axis", "mode=linear|circular"]),
    op("ReverseSequence", indexing::reverse_sequence).inputs(2, 2).attributes(&["batch_axis=0|1", "time_axis=0|1"]),
    op("Trilu", indexing::trilu).inputs(1, 2).attributes(&["upper"]),
    op("Trilu", indexing::trilu).microsoft().inputs(1, 2).attributes(&["upper"]),
    op("EyeLike", indexing::eye_like).attributes(&["dtype", "k"]),
    op("OneHot", indexing::one_hot).inputs(3, 3).attributes(AXIS),
    op("TopK", indexing::top_k).until(9).outputs(2).attributes(&["axis", "k"]),
    op("TopK", indexing::top_k).since(10).inputs(2, 2).outputs(2).attributes(&["axis", "largest", "sorted"]),
    op("Unique", indexing::unique).outputs(4).attributes(&["axis", "sorted"]),
    op("Compress", indexing::compress).inputs(2, 2).attributes(AXIS),

    // Signals.
    cosine_window("BlackmanWindow"), cosine_window("HannWindow"), cosine_window("HammingWindow").until(28),
    cosine_window("HammingWindow").since(29).attributes(&["alpha", "beta", "output_datatype", "periodic"]),
    op("MelWeightMatrix", signal::mel_weight_matrix).since(17).inputs(5, 5).attributes(&["output_datatype"]),
    op("DFT", signal::dft).since(17).until(19).inputs(1, 2).attributes(&["axis", "inverse", "onesided"]),
    op("DFT", signal::dft).since(20).inputs(1, 3).attributes(&["inverse", "onesided"]),
    op("STFT", signal::stft).since(17).inputs(2, 4).attributes(&["onesided"]),

    // Random numbers.
    op("RandomNormal", random::random).inputs(0, 0).attributes(&["dtype", "mean", "scale", "seed", "shape"]),
    op("RandomNormalLike", random::random).attributes(&["dtype", "mean", "scale", "seed"]),
    op("RandomUniform", random::random).inputs(0, 0).attributes(&["dtype", "high", "low", "seed", "shape"]),
    op("RandomUniformLike", random::random).attributes(&["dtype", "high", "low", "seed"]),
    op("Bernoulli", random::bernoulli).attributes(&["dtype", "seed"]),
    op("Multinomial", random::multinomial).attributes(&["dtype=6|7", "sample_size", "seed"]),

    // Quantized values.
    op("QuantizeLinear", quantized::quantize).inputs(2, 3)
        .attributes(&["axis", "block_size", "output_dtype=0|2|3|4|5", "precision=0|1", "saturate"]),
    op("QuantizeLinear", quantized::quantize).microsoft().inputs(2, 3).attributes(AXIS),
    op("DequantizeLinear", quantized::dequantize).inputs(2, 3).attributes(&["axis", "block_size", "output_dtype"]),
    op("DequantizeLinear", quantized::dequantize).microsoft().inputs(2, 3).attributes(AXIS),
    op("DynamicQuantizeLinear", quantized::dynamic_quantize).outputs(3),
    op("MatMulInteger", quantized::integer_product).inputs(2, 4),
    op("QLinearMatMul", quantized::integer_product).inputs(8, 8),
    op("ConvInteger", quantized::integer_product).inputs(2, 4).attributes(CONV),
    op("QLinearConv", quantized::integer_product).inputs(8, 9).attributes(CONV),
    through_floats("QLinearAdd").inputs(2, 8), through_floats("QLinearMul").inputs(2, 8),
    through_floats("QLinearSigmoid"),
    through_floats("QLinearLeakyRelu").attributes(ALPHA),
    through_floats("QLinearSoftmax").attributes(&["axis", "opset"]),
    through_floats("QLinearConcat").inputs(5, MANY).attributes(AXIS),
    through_floats("QLinearGlobalAveragePool").attributes(&["channels_last=0"]),
    through_floats("QLinearAveragePool")
        .attributes(&[AUTO_PAD, "ceil_mode", "channels_last=0", "count_include_pad", "kernel_shape", "pads", "strides"]),
    op("QGemm", quantized::integer_gemm).microsoft().inputs(6, 9).attributes(&["alpha", "transA", "transB"]),
    op("DynamicQuantizeMatMul", quantized::scaled_matmul).microsoft().inputs(3, 5),
    op("MatMulIntegerToFloat", quantized::scaled_matmul).microsoft().inputs(4, 7),

    // Classical machine learning.
    op("TfIdfVectorizer", features::tf_idf).attributes(&[
        "max_gram_length", "max_skip_count", "min_gram_length", "mode=TF|IDF|TFIDF", "ngram_counts", "ngram_indexes",
        "pool_int64s", "weights",
    ]),
    op("ArrayFeatureExtractor", features::extract).domain(ML).until(5).inputs(2, 2),
    op("Binarizer", features::binarize).domain(ML).until(5).attributes(&["threshold"]),
    op("Normalizer", features::normalize).domain(ML).until(5).attributes(&["norm=MAX|L1|L2"]),
    op("Scaler", features::scale).domain(ML).until(5).attributes(&["offset", "scale"]),
    tract("CategoryMapper").domain(ML).until(5)
        .attributes(&["cats_int64s", "cats_strings", "default_int64", "default_string"]),
    tract("LinearClassifier").domain(ML).until(5).outputs(2).attributes(&[
        "classlabels_ints", "classlabels_strings", "coefficients", "intercepts", "multi_class", POST_TRANSFORM,
    ]),
    tract("LinearRegressor").domain(ML).until(5).attributes(&["coefficients", "intercepts", POST_TRANSFORM, "targets"]),
    op("TreeEnsembleClassifier", features::classify_by_trees).domain(ML).until(4).outputs(2).attributes(&[
        "base_values", "class_ids", "class_nodeids", "class_treeids", "class_weights", "classlabels_int64s",
        "classlabels_strings", "nodes_falsenodeids", "nodes_featureids", "nodes_hitrates",
        "nodes_missing_value_tracks_true", "nodes_modes", "nodes_nodeids", "nodes_treeids", "nodes_truenodeids",
        "nodes_values", POST_TRANSFORM,
    ]),
];
