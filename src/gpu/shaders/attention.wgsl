// One query of one head. The keys come 64 at a time, one to a thread, and the softmax is kept up as they go.

struct Parameters {
    q: Dials,
    k: Dials,
    v: Dials,
    mask: Dials,
    // From row to row, in each of the four.
    strides: vec4<u32>,
    rows: u32,
    queries: u32,
    keys: u32,
    depth: u32,
    value_depth: u32,
    // The output is [heads / interleaved][query][interleaved][value_depth].
    interleaved: u32,
    masked: u32,
    // From key to key.
    mask_step: u32,
    zero_nan: u32,
    scale: f32,
    // Zero for none.
    softcap: f32,
}

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read> q: array<f32>;
@group(0) @binding(2) var<storage, read> k: array<f32>;
@group(0) @binding(3) var<storage, read> v: array<f32>;
@group(0) @binding(4) var<storage, read> mask: array<f32>;
@group(0) @binding(5) var<storage, read_write> out: array<f32>;

var<workgroup> scores: array<f32, 64>;
var<workgroup> weights: array<f32, 64>;

@compute @workgroup_size(64)
fn main(place: Place) {
    let row = group_number(place.group, place.groups);
    let query = row / p.interleaved % p.queries;
    let head = row / (p.interleaved * p.queries) * p.interleaved + row % p.interleaved;
    let q_start = start(p.q, head) + query * p.strides.x;
    let k_start = start(p.k, head);
    let v_start = start(p.v, head);
    let mask_start = start(p.mask, head) + query * p.strides.w;
    let columns = min(place.thread + vec4(0u, 64u, 128u, 192u), vec4(p.value_depth - 1u));

    var largest = -0x1.fffffep127;
    var total = 0.0;
    var sums = vec4(0.0);
    for (var first = 0u; first < p.keys; first += 64u) {
        let count = min(64u, p.keys - first);
        let key = first + min(place.thread, count - 1u);
        var score = 0.0;
        for (var at = 0u; at < p.depth; at++) {
            score += q[q_start + at] * k[k_start + key * p.strides.y + at];
        }
        score *= p.scale;
        if p.softcap > 0.0 {
            // Some drivers' tanh overflows.
            score = p.softcap * tanh(clamp(score / p.softcap, -15.0, 15.0));
        }
        if p.masked == 1u {
            score += mask[mask_start + key * p.mask_step];
        }
        scores[place.thread] = score;
        workgroupBarrier();
        let before = largest;
        for (var at = 0u; at < count; at++) {
            largest = max(largest, scores[at]);
        }
        weights[place.thread] = exp(score - largest);
        workgroupBarrier();
        let fade = exp(before - largest);
        total *= fade;
        sums *= fade;
        for (var at = 0u; at < count; at++) {
            let own = v_start + (first + at) * p.strides.z + columns;
            total += weights[at];
            sums.x += weights[at] * v[own.x];
            if p.value_depth > 64u {
                sums += weights[at] * vec4(0.0, v[own.y], v[own.z], v[own.w]);
            }
        }
    }
    // The total is 1 or more, unless every key is hidden or a score is NaN.
    sums = select(sums / total, vec4(0.0), (p.zero_nan == 1u || p.keys == 0u) && !(total > 0.5));
    for (var at = place.thread; at < p.value_depth && row < p.rows; at += 64u) {
        out[row * p.value_depth + at] = sums[at / 64u];
    }
}
