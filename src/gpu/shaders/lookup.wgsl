// Rows of a table, eight values to a thread. Each part of a split table writes the rows that it has.

struct Parameters {
    count: u32,
    blocks: u32,
    cols: u32,
    // Of a row of the output, which may end in zeros.
    width: u32,
    first: u32,
    rows: u32,
}

@group(0) @binding(0) var<uniform> p: Parameters;
@group(0) @binding(3) var<storage, read> indices: array<u32>;
@group(0) @binding(4) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(64)
fn main(place: Place) {
    let index = group_number(place.group, place.groups) * 64u + place.thread;
    let per_row = (p.width + 7u) / 8u;
    let item = index / per_row;
    let col = index % per_row * 8u;
    if item >= p.count || indices[item] - p.first >= p.rows {
        return;
    }
    let block = (indices[item] - p.first) * p.blocks + min(col / 32u, p.blocks - 1u);
    var values = quarter(block, col / 8u % 4u) * scale_of(block);
    for (var at = 0u; at < min(8u, p.width - col); at++) {
        out[item * p.width + col + at] = select(0.0, values[at / 4u][at % 4u], col + at < p.cols);
    }
}
