// LayerNorm or RMSNorm of one row.

struct Parameters {
    rows: u32,
    width: u32,
    centred: u32,
    epsilon: f32,
}

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read> x: array<f32>;
// The scale, and then the bias.
@group(0) @binding(2) var<storage, read> vectors: array<f32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

var<workgroup> partial: array<f32, 64>;

// The mean of the row less `centre`, or of the square of that.
fn moment(first: u32, thread: u32, centre: f32, square: bool) -> f32 {
    var sum = 0.0;
    for (var at = thread; at < p.width; at += 64u) {
        let distance = x[first + at] - centre;
        sum += select(distance, distance * distance, square);
    }
    workgroupBarrier();
    partial[thread] = sum;
    workgroupBarrier();
    sum = 0.0;
    for (var lane = 0u; lane < 64u; lane++) {
        sum += partial[lane];
    }
    return sum / f32(p.width);
}

@compute @workgroup_size(64)
fn main(place: Place) {
    let row = group_number(place.group, place.groups);
    let first = min(row, p.rows - 1u) * p.width;
    var mean = 0.0;
    if p.centred == 1u {
        mean = moment(first, place.thread, 0.0, false);
    }
    let inverse = inverseSqrt(moment(first, place.thread, mean, true) + p.epsilon);
    for (var at = place.thread; at < p.width && row < p.rows; at += 64u) {
        out[first + at] = (x[first + at] - mean) * inverse * vectors[at] + vectors[p.width + at];
    }
}
