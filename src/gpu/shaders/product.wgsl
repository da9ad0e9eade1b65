// What the two shaders for a product share: their bindings, and the way from a sum to the output.

struct Parameters {
    rows: u32,
    blocks: u32,
    // The outputs of this part of the weight, the first of them, and those of the whole.
    outputs: u32,
    first: u32,
    width: u32,
    // Whether the result multiplies what is there, has a residual added, and then goes through ReLU.
    gate: u32,
    residual: u32,
    rectify: u32,
    activation: u32,
    low: f32,
    high: f32,
}

@group(0) @binding(0) var<uniform> p: Parameters;
// Rows of whole blocks.
@group(0) @binding(3) var<storage, read> x: array<vec4<f32>>;
// The factors, and then the bias.
@group(0) @binding(4) var<storage, read> vectors: array<f32>;
@group(0) @binding(5) var<storage, read> residual: array<f32>;
@group(0) @binding(6) var<storage, read_write> out: array<f32>;

fn times_sigmoid(y: f32, argument: f32) -> f32 {
    return y / (1.0 + exp(clamp(-argument, -80.0, 80.0)));
}

// With the processor's fit of the normal distribution's tail.
fn gelu(y: f32) -> f32 {
    let d = min(abs(y), 7.0);
    let tail = -1.0000051 + d * (-1.1509823 + d * (-0.4596202 + d * (-0.052131504 + d * (0.007194301 - d * 0.0004876145))));
    return select(y, 0.0, y < 0.0) - d * exp2(tail);
}

fn activate(y: f32) -> f32 {
    switch p.activation {
        case 1u: { return select(select(y, p.high, y > p.high), p.low, y < p.low); }
        case 2u: { return gelu(y); }
        case 3u: { return times_sigmoid(y, 1.5957692 * y * (1.0 + 0.044715 * y * y)); }
        case 4u: { return times_sigmoid(y, y); }
        case 5u: { return y * clamp(y / 6.0 + 0.5, 0.0, 1.0); }
        default: { return y; }
    }
}

fn store(row: u32, output: u32, sum: f32) {
    if row >= p.rows || output >= p.outputs {
        return;
    }
    let col = p.first + output;
    let at = row * p.width + col;
    var y = activate(sum * vectors[col] + vectors[p.width + col]);
    if p.gate == 1u {
        y *= out[at];
    }
    if p.residual == 1u {
        y += residual[at];
    }
    out[at] = select(y, 0.0, p.rectify == 1u && y < 0.0);
}
