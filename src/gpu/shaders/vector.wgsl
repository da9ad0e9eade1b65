// One row times 16 outputs. Sixteen neighbouring threads read neighbouring blocks, each of four outputs
// for one read of the row.

var<workgroup> partial: array<vec4<f32>, 64>;

fn block_sum(block: u32, a: mat4x4<f32>, b: mat4x4<f32>) -> f32 {
    let first = quarter(block, 0u);
    let second = quarter(block, 1u);
    let third = quarter(block, 2u);
    let fourth = quarter(block, 3u);
    let sums = first[0] * a[0] + first[1] * a[1] + second[0] * a[2] + second[1] * a[3]
        + third[0] * b[0] + third[1] * b[1] + fourth[0] * b[2] + fourth[1] * b[3];
    return dot(sums, vec4(scale_of(block)));
}

@compute @workgroup_size(64)
fn main(place: Place) {
    let group = group_number(place.group, place.groups);
    let row = group % p.rows;
    let first = group / p.rows * 16u;
    let starts = min(first + place.thread / 16u * 4u + vec4(0u, 1u, 2u, 3u), vec4(p.outputs - 1u)) * p.blocks;
    var sums = vec4(0.0);
    for (var block = place.thread % 16u; block < p.blocks; block += 16u) {
        let at = (row * p.blocks + block) * 8u;
        let a = mat4x4(x[at], x[at + 1u], x[at + 2u], x[at + 3u]);
        let b = mat4x4(x[at + 4u], x[at + 5u], x[at + 6u], x[at + 7u]);
        let own = starts + block;
        sums += vec4(block_sum(own.x, a, b), block_sum(own.y, a, b), block_sum(own.z, a, b), block_sum(own.w, a, b));
    }
    partial[place.thread] = sums;
    workgroupBarrier();
    if place.thread < 16u {
        var sum = 0.0;
        for (var lane = 0u; lane < 16u; lane++) {
            sum += partial[place.thread / 4u * 16u + lane][place.thread % 4u];
        }
        store(row, first + place.thread, sum);
    }
}
