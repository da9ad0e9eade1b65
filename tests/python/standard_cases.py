"""Draws random forms of the standard ops. Each function takes a `Draw` and returns a `Case`."""

import random
from dataclasses import dataclass, field

import numpy as np

KINDS = {}
FLOATS = [np.float32, np.float32, np.float16]


@dataclass
class Constant:
    """An input that the model holds."""

    value: np.ndarray


@dataclass
class Case:
    op: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    opset: int = 22
    outputs: int = 1
    domain: str = ""
    # How far an integer output may be off, where the op rounds.
    steps: int = 0
    # Whether ONNX's own evaluator is the judge, as it is where ONNX Runtime departs from the specification.
    by_reference: bool = False


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numpy = np.random.default_rng(self.getrandbits(32))

    def flag(self):
        return self.randint(0, 1)

    def list(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def values(self, shape, dtype=np.float32, spread=1.0):
        if np.dtype(dtype).kind == "f":
            return np.asarray(self.numpy.standard_normal(shape) * spread, dtype)
        return np.asarray(self.numpy.integers(-9 if np.dtype(dtype).kind == "i" else 0, 10, shape)).astype(dtype)

    def codes(self, shape, dtype):
        return np.asarray(self.numpy.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape), dtype)

    def either(self, value, dtype=None):
        """An input that is a constant, or is fed."""
        return Constant(np.asarray(value, dtype)) if self.flag() else np.asarray(value, dtype)

    def axis(self, rank):
        return self.randrange(-rank, rank)


def kind(function):
    KINDS[function.__name__] = function
    return function


def ints(values):
    return Constant(np.asarray(values, np.int64))


@kind
def resize(d):
    shape, mode = d.list(2, 1, 3) + d.list(2, 1, 12), d.choice(["nearest", "linear", "cubic"])
    places = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    options = {"mode": mode, "coordinate_transformation_mode": d.choice(places)}
    if mode == "nearest":
        options["nearest_mode"] = d.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    if mode == "cubic":
        options |= {"cubic_coeff_a": d.choice([-0.5, -0.75]), "exclude_outside": d.flag()}
    axes = d.choice([None, [2, 3], [3, 2], [-1]])
    options |= {"axes": axes} if axes else {}
    count, x = len(axes or "hw"), d.values(shape)
    if d.flag():
        scales = [1, 1][: 2 * (not axes)] + [d.choice([1, 1.3, 1.5, 2, 2, 3]) for _ in range(count)]
        # ONNX Runtime copies its input if no length changes, whatever the scales.
        same = all(
            int(shape[axis] * scale) == shape[axis] for axis, scale in zip(axes or range(4), scales, strict=True)
        )
        return Case("Resize", [x, None, d.either(scales, np.float32)], options, by_reference=same)
    sizes = shape[: 2 * (not axes)] + d.list(count, 1, 20)
    return Case("Resize", [x, None, None, d.either(sizes, np.int64)], options)


@kind
def resize_with_antialias(d):
    options = {"mode": d.choice(["linear", "cubic"]), "antialias": 1, "axes": [2, 3], "exclude_outside": d.flag()}
    options["keep_aspect_ratio_policy"] = d.choice(["stretch", "not_larger", "not_smaller"])
    return Case("Resize", [d.values([1, 2, *d.list(2, 8, 20)]), None, None, ints(d.list(2, 3, 24))], options)


@kind
def resize_of_old(d):
    (op, opset), mode = d.choice([("Upsample", 7), ("Upsample", 9), ("Resize", 10)]), d.choice(["nearest", "linear"])
    scales = [1.0, 1.0] + [d.choice([1.5, 2.0, 3.0] + [0.5, 0.6] * (op == "Resize")) for _ in "hw"]
    x = d.values([1, 2, *d.list(2, 4, 9)])
    if opset == 7:
        return Case(op, [x], {"mode": mode, "scales": scales}, opset)
    return Case(op, [x, d.either(scales, np.float32)], {"mode": mode}, opset)


def window(d, rank, dilated=True):
    sizes = d.list(rank, 1, 3)
    options = {"kernel_shape": sizes, "strides": d.list(rank, 1, 3)}
    if d.random() < 0.3:
        # ONNX Runtime pads by a negative amount where a stride is longer than the window.
        options["strides"] = [d.randint(1, size) for size in sizes]
        return options | {"auto_pad": d.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    pads = {"pads": [d.randrange(size) for size in sizes * 2]}
    return options | pads | ({"dilations": d.list(rank, 1, 2)} if dilated else {})


@kind
def pool(d):
    rank, op = d.randint(1, 3), d.choice(["AveragePool", "MaxPool", "LpPool"])
    options = window(d, rank)
    options |= {"ceil_mode": d.flag()} if "pads" in options else {}
    options |= {"AveragePool": {"count_include_pad": d.flag()}, "LpPool": {"p": d.randint(1, 3)}}.get(op, {})
    outputs = 1 + (op == "MaxPool" and d.flag())
    options |= {"storage_order": d.flag()} if outputs == 2 else {}
    return Case(op, [d.values(d.list(2, 1, 3) + d.list(rank, 5, 9))], options, outputs=outputs)


@kind
def global_pool(d):
    op, x = d.choice(["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"]), d.values([2, 3, *d.list(2, 1, 150)])
    return Case(op, [(x + 8).astype(d.choice(FLOATS))], opset=17)


@kind
def convolution(d):
    rank, groups, op = d.randint(1, 2), d.randint(1, 2), d.choice(["Conv", "ConvTranspose"])
    options, (inner, outer) = window(d, rank) | {"group": groups}, d.list(2, 1, 3)
    x = d.values([d.randint(1, 2), inner * groups, *d.list(rank, 5, 8)])
    shape = [outer * groups, inner] if op == "Conv" else [inner * groups, outer]
    if op == "ConvTranspose":
        options["output_padding"] = [d.randrange(stride) for stride in options["strides"]]
        if "pads" in options and d.flag():
            del options["pads"]
            sides = zip(x.shape[2:], *map(options.get, ["strides", "kernel_shape", "dilations"]), strict=True)
            options["output_shape"] = [(n - 1) * s + (k - 1) * gap + 1 - d.randrange(4) for n, s, k, gap in sides]
    bias = [d.values([outer * groups])] * d.flag()
    return Case(op, [x, d.values(shape + options["kernel_shape"]), *bias], options)


@kind
def col2im(d):
    rank = d.randint(1, 3)
    image, block, strides, gaps = d.list(rank, 5, 7), d.list(rank, 1, 3), d.list(rank, 1, 2), d.list(rank, 1, 2)
    pads = d.list(2 * rank, 0, 1)
    spans = np.array(image) + pads[:rank] + pads[rank:] - (np.array(block) - 1) * gaps - 1
    x = d.values([2, 2 * np.prod(block), np.prod(spans // strides + 1)])
    options = {"strides": strides, "dilations": gaps, "pads": pads}
    # Unless the image has two axes, ONNX Runtime gets dilated blocks wrong in all channels but the first.
    return Case("Col2Im", [x, d.either(image, np.int64), ints(block)], options, by_reference=rank != 2)


@kind
def reduction(d):
    name = d.choice(["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"])
    dtype = d.choice([np.float32, np.float32, np.float64] + [np.int32, np.int64] * (not name.startswith("Log")))
    shape = d.list(d.randint(1, 4), 1, 3 if name == "Prod" else 20)
    x = d.values(shape[:2] if name == "Prod" else shape, dtype, 100 if name == "LogSumExp" else 1)
    x = {"LogSum": np.abs(x), "Sum": x * dtype(2**40 + 1) if dtype == np.int64 else x}.get(name, x)
    axes, options = d.sample(range(-x.ndim, 0), d.randint(0, x.ndim)), {"keepdims": d.flag()}
    if d.flag():
        return Case("Reduce" + name, [x], options | ({"axes": axes} if axes else {}), opset=12)
    return Case("Reduce" + name, [x, ints(axes)], options | {"noop_with_empty_axes": d.flag()})


@kind
def reduction_of_nothing(d):
    shape, name = d.sample([0, 2, 3], 3), d.choice(["L1", "L2", "LogSumExp", "Max", "Min", "Prod", "Sum", "SumSquare"])
    return Case("Reduce" + name, [d.values(shape), ints([d.randrange(3)])], {"keepdims": d.flag()})


@kind
def along_an_axis(d):
    op = d.choice(["ArgMax", "ArgMin", "Softmax", "LogSoftmax", "Hardmax", "LpNormalization"])
    x = d.values(d.list(d.randint(1, 4), 1, 20), spread=5)
    options = {"axis": d.axis(x.ndim)}
    if op.startswith("Arg"):
        x = x.round().astype(d.choice([np.float32, np.int32, np.int64]))
        options |= {"keepdims": d.flag(), "select_last_index": d.flag()}
    return Case(op, [x], options, d.choice([12, 13]))


@kind
def cumulative(d):
    x = d.values(d.list(d.randint(1, 3), 1, 5), d.choice([np.float32, np.float64, np.int32, np.int64]))
    options = {"exclusive": d.flag(), "reverse": d.flag()}
    return Case(d.choice(["CumSum", "CumProd"]), [x, d.either(d.axis(x.ndim), np.int32)], options, opset=26)


@kind
def top_k(d):
    x = d.values(d.list(d.randint(1, 3), 1, 9), d.choice([np.float32, np.int64]))
    axis = d.axis(x.ndim)
    if d.random() < 0.2:
        return Case("TopK", [x.astype(np.float32)], {"axis": axis % x.ndim, "k": 1}, opset=9, outputs=2)
    count = d.either([d.randint(0, x.shape[axis])], np.int64)
    return Case("TopK", [x, count], {"axis": axis, "largest": d.flag()}, outputs=2)


@kind
def selection(d):
    x = d.values(d.list(d.randint(1, 3), 1, 5), np.int64) // 6
    x, options = x.astype(d.choice([np.float32, np.int64])), {"axis": d.axis(x.ndim)} if d.flag() else {}
    if d.flag():
        return Case("Unique", [x], options | {"sorted": d.flag()}, outputs=4)
    return Case("Compress", [x, d.values([d.randint(1, 7)]) > 0], options)


@kind
def elements(d):
    x = d.values(d.list(d.randint(1, 3), 1, 5), d.choice([np.float32, np.int32, np.float64]))
    axis = d.axis(x.ndim)
    indices = d.numpy.integers(-x.shape[axis], x.shape[axis], [d.randint(1, n) for n in x.shape])
    if d.flag():
        return Case("GatherElements", [x, d.either(indices, d.choice([np.int32, np.int64]))], {"axis": axis})
    options = {"axis": axis, "reduction": d.choice(["none", "add", "mul", "min", "max"])}
    return Case("ScatterElements", [x, d.either(indices), d.values(indices.shape, x.dtype)], options)


@kind
def tuples(d):
    x = d.values(d.list(d.randint(2, 4), 1, 4), d.choice([np.float32, np.int64]))
    batch = d.flag()
    depth, front = d.randint(1, x.ndim - batch), [*x.shape[:batch], *d.list(d.randint(0, 2), 1, 3)]
    indices = np.stack([d.numpy.integers(-n, n, front) for n in x.shape[batch : batch + depth]], -1)
    if batch or d.flag():
        return Case("GatherND", [x, d.either(indices)], {"batch_dims": batch})
    options = {"reduction": d.choice(["none", "add", "mul", "min", "max"])}
    return Case("ScatterND", [x, d.either(indices), d.values(front + list(x.shape[depth:]), x.dtype)], options)


@kind
def matrices(d):
    x, op = d.values(d.list(d.randint(2, 3), 1, 5)), d.choice(["Trilu", "EyeLike", "Det", "OneHot"])
    if op == "Trilu":
        return Case(op, [x, d.either(d.randint(-6, 6), np.int64)], {"upper": d.flag()})
    if op == "EyeLike":
        return Case(op, [d.values(x.shape[:2])], {"k": d.randint(-2, 2), "dtype": d.choice([1, 7])})
    if op == "OneHot":
        values = d.either([2, 5], np.float32)
        return Case(op, [d.values(x.shape, np.int64), d.either(6, np.int64), values], {"axis": d.axis(x.ndim + 1)})
    return Case(op, [d.values([*x.shape, x.shape[-1]])])


@kind
def rearrangement(d):
    op, size = d.choice(["DepthToSpace", "SpaceToDepth", "CenterCropPad", "ReverseSequence"]), d.randint(1, 3)
    n, c, h, w = d.list(4, 1, 4)
    if op == "DepthToSpace":
        return Case(op, [d.values([n, c * size**2, h, w])], {"blocksize": size, "mode": d.choice(["DCR", "CRD"])})
    if op == "SpaceToDepth":
        return Case(op, [d.values([n, c, h * size, w * size])], {"blocksize": size})
    if op == "CenterCropPad":
        return Case(op, [d.values([c, h + 2, w + 2]), d.either(d.list(2, 1, 9), np.int64)], {"axes": [-1, 1]})
    time, x = d.flag(), d.values([n, c, h])
    lengths = d.either(d.list(x.shape[1 - time], 0, x.shape[time]), np.int64)
    return Case(op, [x, lengths], {"time_axis": time, "batch_axis": 1 - time})


@kind
def grid_sample(d):
    rank = d.randint(2, 3)
    options = {"mode": d.choice(["nearest", "linear"] + ["cubic"] * (rank == 2)), "align_corners": d.flag()}
    options["padding_mode"] = d.choice(["zeros", "border", "reflection"])
    return Case(
        "GridSample", [d.values([2, 3, *d.list(rank, 2, 6)]), d.values([2, *d.list(rank, 1, 5), rank])], options
    )


@kind
def affine_grid(d):
    rank = d.randint(2, 3)
    size = d.either([2, 3, *d.list(rank, 2, 5)], np.int64)
    return Case("AffineGrid", [d.values([2, rank, rank + 1]), size], {"align_corners": d.flag()})


@kind
def deform_conv(d):
    (groups, shifts), sizes, strides, pads = d.list(2, 1, 2), d.list(2, 1, 3), d.list(2, 1, 2), d.list(4, 0, 1)
    x, taps = d.values([2, 4, 6, 7]), shifts * sizes[0] * sizes[1]
    out = list((np.array([6, 7]) + pads[:2] + pads[2:] - sizes) // strides + 1)
    weights = Constant(d.values([6, 4 // groups, *sizes]))
    inputs = [x, weights, d.values([2, 2 * taps, *out]), d.either(d.values([6])), d.values([2, taps, *out])]
    return Case(
        "DeformConv", inputs[: d.randint(3, 5)], dict(group=groups, offset_group=shifts, strides=strides, pads=pads)
    )


def boxes(d, count, size):
    corners = d.numpy.uniform(-1, size, [count, 2])
    return np.concatenate([corners, corners + d.numpy.uniform(0, size / 2, [count, 2])], 1).astype(np.float32)


@kind
def roi_align(d):
    count, opset = d.randint(0, 4), d.choice([10, 16])
    options = {"output_height": d.randint(1, 3), "output_width": d.randint(1, 3), "sampling_ratio": d.randint(0, 2)}
    options |= {"mode": d.choice(["avg", "max"]), "spatial_scale": d.choice([0.5, 1.0])}
    images = np.array(d.list(count, 0, 1), np.int64)
    return Case("RoiAlign", [d.values([2, 3, 9, 11]), boxes(d, count, 12), images], options, opset)


@kind
def max_roi_pool(d):
    regions = np.concatenate([np.float32([[0], [1], [1]]), boxes(d, 3, 12)], 1)
    options = {"pooled_shape": d.list(2, 1, 3), "spatial_scale": d.choice([0.5, 1.0])}
    return Case("MaxRoiPool", [d.values([2, 3, 9, 11]), regions], options, opset=21)


@kind
def non_max_suppression(d):
    count = d.randint(1, 30)
    limits = [d.either([d.randint(0, 9)], np.int64), d.either(d.random() / 2, np.float32), d.either([0], np.float32)]
    inputs = [boxes(d, 2 * count, 6).reshape(2, count, 4), d.values([2, 3, count]).round(1), *limits]
    return Case("NonMaxSuppression", inputs[: d.randint(2, 5)], {"center_point_box": d.flag()})


@kind
def fourier(d):
    if d.flag():
        x = d.values([2, *d.list(2, 2, 9), d.randint(1, 2)])
        options = {"inverse": d.flag(), "onesided": d.flag()}
        if options["onesided"]:
            x = d.values([*x.shape[:3], 1 + options["inverse"]])
        length, axis = d.choice([None, d.either(d.randint(2, 12), np.int64)]), d.choice([1, 2, -2])
        # ONNX Runtime does not cut a one-sided spectrum to the length that is asked for.
        cut = bool(options["inverse"] and options["onesided"] and length is not None)
        if d.flag():
            return Case("DFT", [x, length], options | {"axis": axis}, opset=17, by_reference=cut)
        return Case("DFT", [x, length, ints(axis)], options, by_reference=cut)
    frame, x = d.randint(2, 12), d.values([2, d.randint(12, 40), *[1] * d.flag()])
    inputs = [x, ints(d.randint(1, 5)), d.choice([None, d.either(d.values([frame]))]), ints(frame)]
    return Case("STFT", inputs, {"onesided": d.flag()})


@kind
def signal_tables(d):
    if d.flag():
        op = d.choice(["HannWindow", "HammingWindow", "BlackmanWindow"])
        return Case(op, [np.array(d.randint(3, 40), np.int64)], {"periodic": d.flag()})
    edges = [np.array(hertz, np.float32) for hertz in (d.randint(0, 300), d.randint(2000, 7900))]
    return Case("MelWeightMatrix", [ints(d.randint(4, 40)), ints(d.choice([64, 400, 512])), ints(16000), *edges])


@kind
def norm(d):
    op = d.choice(["LayerNormalization", "RMSNormalization", "BatchNormalization", "InstanceNormalization"] + ["Other"])
    x = d.values([2, 4, *d.list(2, 2, 5)], d.choice(FLOATS)) + 3
    if op in ("LayerNormalization", "RMSNormalization"):
        axis, layer = d.axis(4), op == "LayerNormalization"
        terms = [d.either(d.values(x.shape[axis:], x.dtype)) for _ in range(1 + layer * d.flag())]
        return Case(op, [x, *terms], {"axis": axis, "epsilon": 0.01}, 23, 1 + 2 * layer * d.flag())
    terms = [d.either(np.abs(d.values([4], x.dtype))) for _ in range(4)]
    if op != "Other":
        return Case(op, [x, *terms[: 4 if op == "BatchNormalization" else 2]], {"epsilon": 0.01})
    return d.choice(
        [
            Case("GroupNormalization", [x, *terms[:2]], {"num_groups": 2}),
            Case("LRN", [x], {"size": d.choice([3, 5]), "alpha": 0.3}),
            Case("MeanVarianceNormalization", [x.astype(np.float32)], {"axes": [0, 2]}),
        ]
    )


UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsInf
IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh
ThresholdedRelu""".split()


@kind
def each_element(d):
    op = d.choice(UNARY + ["Clip", "PRelu", "FastGelu", "BiasGelu", "QuickGelu"])
    x = d.values([3, 40], spread=d.choice([0.01, 1, 30]))
    if op == "Clip":
        x = x.astype(d.choice([np.float32, np.int64]))
        return Case(op, [x, *(d.choice([None, d.either(bound, x.dtype)]) for bound in d.list(2, -2, 2))])
    terms = [d.either(d.values([40]))] * (op in ("PRelu", "BiasGelu", "FastGelu"))
    return Case(op, [x, *terms], domain="com.microsoft" if op[1:].endswith("Gelu") else "")


@kind
def product(d):
    m, k, n, a, b = d.list(5, 1, 6)
    dtype = d.choice([np.float32, np.float32, np.float64, np.int32, np.int64])
    if d.flag():
        left, right = d.choice([[], [m], [a, m], [b, 1, m], [1, m]]), d.choice([[k], [k, n], [a, k, n], [1, 1, k, n]])
        return Case("MatMul", [d.values([*left, k], dtype), d.values(right, dtype)])
    options = {"transA": d.flag(), "transB": d.flag(), "alpha": d.choice([1.0, 0.5]), "beta": d.choice([1.0, 0.0, 2.0])}
    sides = [d.values([k, m] if options["transA"] else [m, k]), d.values([n, k] if options["transB"] else [k, n])]
    return Case("Gemm", [*sides, d.choice([None, d.values(d.choice([[], [n], [m, 1], [m, n]]))])], options)


EQUATIONS = [
    "bij,bjk->bik", "bij, bjk", "ij->ji", "ij->", "ii->i", "ii", "i,j->ij", "...ij,...jk->...ik", "...ij,jk", "ba",
    "bhwc,hkc->bhwk", "ij,jk,kl->il", "iJ,Jk", "ij,kl->ik", "ij,ij->ij", "i...j,j->...i", "bii,bi->b", ",ij->j",
]  # fmt: skip


@kind
def einsum(d):
    equation, sizes = d.choice(EQUATIONS), {}
    if d.flag():
        terms = ["".join(d.choices("abcde", k=d.randint(1, 3))) for _ in range(d.randint(1, 3))]
        letters = sorted(set("".join(terms)))
        equation = ",".join(terms) + "->" + "".join(d.sample(letters, d.randint(0, len(letters))))
    terms = equation.replace(" ", "").replace("...", "YZ").split("->")[0].split(",")
    shapes = [[sizes.setdefault(axis, d.randint(1, 5)) for axis in term] for term in terms]
    if equation == "...ij,...jk->...ik":
        shapes[d.flag()][d.flag()] = 1
    dtype = d.choice([np.float32, np.float32, np.int64])
    return Case("Einsum", [d.values(shape, dtype) for shape in shapes], {"equation": equation}, by_reference=True)


@kind
def quantize(d):
    x, dtype = d.values([2, 6, 5], spread=d.choice([1, 300])), d.choice([np.uint8, np.int8, np.uint16, np.int16])
    options, shape = d.choice([({}, []), ({}, [6]), ({"axis": -1}, [5]), ({"block_size": 4}, [2, 2, 5])])
    scales, zeros = d.either(np.abs(d.values(shape)) / 20 + 0.01, np.float32), d.either(d.values(shape, dtype))
    return d.choice(
        [
            Case("QuantizeLinear", [x, scales, zeros], options, 21),
            Case("QuantizeLinear", [x, scales], options | {"output_dtype": d.choice([2, 3, 4, 5])}, 21),
            Case("DequantizeLinear", [d.codes(x.shape, dtype), scales, zeros][: d.randint(2, 3)], options, 21),
            Case("DynamicQuantizeLinear", [d.choice([x, np.abs(x), x * 0])], outputs=3),
        ]
    )


def weight_codes(d, shape, dtype):
    """Seven bits, since without VNNI ONNX Runtime sums pairs of products in 16 bits, which saturate."""
    return d.codes(shape, dtype) // 2


def quantized(d, dtype, scale, channels=()):
    """A scale and a zero point."""
    zeros = np.broadcast_to(d.values([], dtype), channels).copy()
    return [Constant(np.asarray(d.numpy.uniform(1, 2, channels) * scale, np.float32)), Constant(zeros)]


@kind
def integer_product(d):
    own, other = d.choice([(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)])
    conv, channels = d.flag(), d.choice([(), (4,)])
    options = window(d, 2) | {"group": d.randint(1, 2)} if conv else {}
    x = d.codes([d.randint(1, 2), 6, 7, 8] if conv else d.choice([[3, 9], [2, 3, 9]]), own)
    weights = d.either(weight_codes(d, [4, 6 // options["group"], *options["kernel_shape"]] if conv else [9, 4], other))
    left, right, result = quantized(d, own, 0.02), quantized(d, other, 0.01, channels), quantized(d, own, 0.5)
    if d.flag():
        zeros = [left[1], quantized(d, other, 1, () if conv else channels)[1]][: d.randint(0, 2)]
        return Case("ConvInteger" if conv else "MatMulInteger", [x, weights, *zeros], options)
    inputs = [x, *left, weights, *right, *result] + [Constant(d.values([4], np.int32) * 999)] * conv * d.flag()
    return Case("QLinearConv" if conv else "QLinearMatMul", inputs, options, steps=1)


@kind
def quantized_ops_of_onnx_runtime(d):
    dtype = d.choice([np.uint8, np.int8])
    a, b = ([d.codes([2, 3, 4, 6], dtype), *quantized(d, dtype, 0.02)] for _ in "ab")
    result, weights = quantized(d, dtype, 0.03), Constant(weight_codes(d, [6, 5], np.int8))
    columns, bias = quantized(d, np.int8, 0.001, d.choice([(), (5,)])), Constant(d.values([5]))
    op, inputs, options = d.choice(
        [
            (d.choice(["QLinearAdd", "QLinearMul"]), a + b + result, {}),
            (d.choice(["QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool"]), a + result, {}),
            ("QLinearAveragePool", a + result, {"kernel_shape": [2, 2]}),
            ("QLinearConcat", result + a + b, {"axis": 1}),
            ("QGemm", [a[0][0, 0], *a[1:], weights, *columns, Constant(d.values([5], np.int32) * 99), *result], {}),
            ("DynamicQuantizeMatMul", [d.values([2, 4, 6]), weights, *columns, bias], {}),
            ("MatMulIntegerToFloat", [a[0], weights, a[1], columns[0], a[2], columns[1], bias], {}),
        ]
    )
    return Case(op, inputs, options, domain="com.microsoft", steps=1)


@kind
def features(d):
    x = d.values([d.randint(1, 4), 5])
    stump = dict(nodes_treeids=[0] * 3, nodes_nodeids=[0, 1, 2], nodes_featureids=[1, 0, 0], nodes_values=[0.1, 0, 0])
    stump |= dict(nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"], nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0])
    classes, after = d.randint(2, 3), {"post_transform": d.choice(["NONE", "SOFTMAX", "LOGISTIC"])}
    # As scikit-learn's forests and boosted trees are exported: two classes share one score.
    scores = 1 if classes == 2 else classes
    leaves = dict(class_treeids=[0] * 2 * scores, class_nodeids=[1] * scores + [2] * scores)
    leaves |= dict(class_ids=[*range(scores)] * 2, class_weights=[d.random() for _ in range(2 * scores)])
    stump |= leaves | {"classlabels_int64s": list(range(classes))}
    if classes == 2 and after["post_transform"] != "NONE":
        stump["class_weights"][0], after = -0.7, {"post_transform": "LOGISTIC"}
    line = dict(coefficients=d.values([5 * classes]).tolist(), intercepts=d.values([classes]).tolist())
    op, inputs, options = d.choice(
        [
            ("ArrayFeatureExtractor", [d.choice([x, x[0]]), ints(d.choice([[1, 4], [[0], [2]]]))], {}),
            ("Binarizer", [x], {"threshold": 0.3}),
            ("Scaler", [x], {"offset": d.values([5]).tolist(), "scale": d.values([5]).tolist()}),
            ("Normalizer", [x], {"norm": d.choice(["MAX", "L1", "L2"])}),
            ("LinearRegressor", [x], line | {"targets": classes}),
            ("LinearClassifier", [x], line | after | {"classlabels_ints": [4, 7, 9][:classes]}),
            ("TreeEnsembleClassifier", [x], stump | after),
        ]
    )
    return Case(op, inputs, options, outputs=1 + op.endswith("Classifier"), domain="ai.onnx.ml")
