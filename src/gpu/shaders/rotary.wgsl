// The rotary embedding that turns the halves of a row, one value to a thread.

struct Parameters {
    x: Dials,
    cosines: Dials,
    sines: Dials,
    len: u32,
    depth: u32,
}

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read> cosines: array<f32>;
@group(0) @binding(3) var<storage, read> sines: array<f32>;
@group(0) @binding(4) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(64)
fn main(place: Place) {
    let index = group_number(place.group, place.groups) * 64u + place.thread;
    if index >= p.len {
        return;
    }
    let row = index / p.depth;
    let at = index % p.depth;
    let first = start(p.x, row);
    let other = x[first + (at + p.depth / 2u) % p.depth];
    let turned = select(other, -other, at < p.depth / 2u);
    out[index] = x[first + at] * cosines[start(p.cosines, row) + at] + turned * sines[start(p.sines, row) + at];
}
