// A copy, sum or product through strides, one value to a thread. It serves every move, slice and join.

struct Parameters {
    lens: vec4<u32>,
    a: vec4<u32>,
    b: vec4<u32>,
    out: vec4<u32>,
    a_start: u32,
    b_start: u32,
    out_start: u32,
    // From this position on along the fastest axis, the result is zero.
    valid: u32,
    operation: u32,
}

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read> a: array<f32>;
@group(0) @binding(2) var<storage, read> b: array<f32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(64)
fn main(place: Place) {
    let index = group_number(place.group, place.groups) * 64u + place.thread;
    if index >= p.lens.x * p.lens.y * p.lens.z * p.lens.w {
        return;
    }
    let at = coordinates(index, p.lens);
    var y = 0.0;
    if at.x < p.valid {
        y = a[p.a_start + dot(at, p.a)];
    }
    switch p.operation {
        case 1u: { y += b[p.b_start + dot(at, p.b)]; }
        case 2u: { y *= b[p.b_start + dot(at, p.b)]; }
        default: {}
    }
    out[p.out_start + dot(at, p.out)] = y;
}
