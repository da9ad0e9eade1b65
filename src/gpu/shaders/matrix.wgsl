// 64 rows times 64 outputs, a block at a time through workgroup memory. Each thread sums four by four.

// By quad of the block, and then by row or output.
var<workgroup> xs: array<vec4<f32>, 512>;
var<workgroup> ws: array<vec4<f32>, 512>;

@compute @workgroup_size(256)
fn main(place: Place) {
    let group = group_number(place.group, place.groups);
    let across = (p.outputs + 63u) / 64u;
    let first_row = group / across * 64u;
    let first_output = group % across * 64u;
    let line = place.thread / 4u;
    let which = place.thread % 4u;
    let x_start = min(first_row + line, p.rows - 1u) * p.blocks;
    let w_start = min(first_output + line, p.outputs - 1u) * p.blocks;
    let row = place.thread / 16u;
    let output = place.thread % 16u;

    // A column for each row.
    var sums = mat4x4<f32>();
    for (var block = 0u; block < p.blocks; block++) {
        let weights = quarter(w_start + block, which) * scale_of(w_start + block);
        let at = which * 128u + line;
        xs[at] = x[(x_start + block) * 8u + 2u * which];
        xs[at + 64u] = x[(x_start + block) * 8u + 2u * which + 1u];
        ws[at] = weights[0];
        ws[at + 64u] = weights[1];
        workgroupBarrier();
        for (var quad = 0u; quad < 512u; quad += 64u) {
            let r = quad + row;
            let o = quad + output;
            let w = transpose(mat4x4(ws[o], ws[o + 16u], ws[o + 32u], ws[o + 48u]));
            sums += w * mat4x4(xs[r], xs[r + 16u], xs[r + 32u], xs[r + 48u]);
        }
        workgroupBarrier();
    }
    for (var at = 0u; at < 16u; at++) {
        store(first_row + row + at / 4u * 16u, first_output + output + at % 4u * 16u, sums[at / 4u][at % 4u]);
    }
}
