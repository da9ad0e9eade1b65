// What every shader starts with. Binding 0 is its parameters, and the host defines BITS.

struct Place {
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
}

// A long dispatch is folded into lines, and the last may run past the work.
fn group_number(group: vec3<u32>, groups: vec3<u32>) -> u32 {
    return group.y * groups.x + group.x;
}

// Axes to count through, the fastest first.
struct Dials {
    lens: vec4<u32>,
    strides: vec4<u32>,
}

fn coordinates(index: u32, lens: vec4<u32>) -> vec4<u32> {
    return vec4(index, index / lens.x, index / (lens.x * lens.y), index / (lens.x * lens.y * lens.z)) % lens;
}

fn start(dials: Dials, index: u32) -> u32 {
    return dot(coordinates(index, dials.lens), dials.strides);
}
