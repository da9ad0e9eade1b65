//! Matrix products and convolutions over packed weights.
//!
//! A task is a chunk of rows times [`WIDTH`] output columns. A thread prepares a chunk's activations
//! once, for all the tasks and products that it goes on to run over them.

mod activations;
mod chunk;
mod epilogue;
mod float;
mod input;
mod integer;
mod steps;

pub use input::Input;

use crate::buffer::{Disjoint, Scratch};
use crate::simd::{Job, Simd, prefetch};
use crate::team::Tasks;
use crate::{Activation, Kernel, Packed, Team, Window};
use activations::{Quantize, SPANS, Tiling, form};
use chunk::Chunk;
use epilogue::Epilogue;
use float::FloatPanel;
use integer::IntegerPanel;
use std::cell::RefCell;

/// Output columns in a task: a whole number of panels on every kernel.
const WIDTH: usize = 64;

/// The most products that can share one input.
const MAX_PRODUCTS: usize = 4;

/// A chunk's activations should fill about half of the smallest common second-level cache.
const CHUNK_BYTES: usize = 300 << 10;

/// `activation(x · weightsᵀ * factors + bias)`.
#[derive(Clone, Copy, Debug)]
pub struct Affine<'a> {
    pub weights: &'a Packed,
    pub factors: Option<&'a [f32]>,
    pub bias: Option<&'a [f32]>,
    pub activation: Activation,
}

/// `main * gate + residual`, then ReLU if `rectify`.
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    pub main: Affine<'a>,
    pub gate: Option<Affine<'a>>,
    /// Whether the output holds a residual to add to.
    pub residual: bool,
    pub rectify: bool,
    /// Values in a row of the output, and the first of them that this product writes.
    pub out_stride: usize,
    pub out_offset: usize,
}

impl<'a> Product<'a> {
    /// `x · weightsᵀ` and nothing more.
    pub fn plain(weights: &'a Packed) -> Self {
        let main = Affine { weights, factors: None, bias: None, activation: Activation::Identity };
        Product { main, gate: None, residual: false, rectify: false, out_stride: weights.rows(), out_offset: 0 }
    }

    fn factors(&self) -> impl Iterator<Item = &Affine<'a>> {
        std::iter::once(&self.main).chain(&self.gate)
    }

    fn tasks(&self) -> usize {
        self.main.weights.rows().div_ceil(WIDTH)
    }
}

/// Runs each product over `input`, into the output of the same index.
///
/// All weights must be packed for one kernel. A row's result does not depend on the other rows, or
/// on the team.
pub fn multiply(team: &Team, input: &Input, products: &[Product], outputs: &mut [&mut [f32]]) {
    assert!(products.len() == outputs.len());
    for (products, outputs) in products.chunks(MAX_PRODUCTS).zip(outputs.chunks_mut(MAX_PRODUCTS)) {
        let mut outputs = outputs.iter_mut();
        let outputs = std::array::from_fn(|_| Disjoint::new(outputs.next().map_or(&mut [], |out| out)));
        if input.rows() > 0 {
            PIXELS.with_borrow_mut(|pixels| Plan::new(team, input, products, &outputs, pixels).run(team));
        }
    }
}

thread_local! {
    static PIXELS: RefCell<[Scratch; SPANS.len()]> = RefCell::default();
    static WORKSPACE: RefCell<Workspace> = RefCell::default();
}

/// What the threads of one [`multiply`] share.
struct Plan<'a> {
    kernel: Kernel,
    input: &'a Input<'a>,
    products: &'a [Product<'a>],
    outputs: &'a [Disjoint<'a, f32>; MAX_PRODUCTS],
    rows: usize,
    chunk_rows: usize,
    work: usize,
    /// For each span, the input's pixels rounded once, where that serves every tap.
    pixels: [Option<&'a [u8]>; SPANS.len()],
}

impl<'a> Plan<'a> {
    fn new(
        team: &Team,
        input: &'a Input<'a>,
        products: &'a [Product<'a>],
        outputs: &'a [Disjoint<'a, f32>; MAX_PRODUCTS],
        pixel_scratch: &'a mut [Scratch; SPANS.len()],
    ) -> Self {
        let (kernel, rows, cols) = (products[0].main.weights.kernel, input.rows(), input.cols());
        assert!(
            input
                .norm
                .is_none_or(|norm| input.window.is_pointwise() && [norm.scale.len(), cols] == [input.channels; 2])
        );
        let (mut used, mut floats, mut weights, mut tasks) = ([false; SPANS.len()], false, 0, 0);
        for product in products {
            assert!(product.out_offset + product.main.weights.rows() <= product.out_stride);
            tasks += product.tasks();
            for Affine { weights: packed, .. } in product.factors() {
                assert!(packed.kernel == kernel && packed.cols() == cols);
                assert!(packed.rows() == product.main.weights.rows());
                *packed.span().map_or(&mut floats, |span| &mut used[form(span)]) = true;
                weights += packed.rows() * cols;
            }
        }
        // Fetching a weight costs as much as multiplying it with about eight rows.
        let work = weights.saturating_mul(rows + 8);
        let threads = team.threads(work);

        let row_bytes = if floats { 4 * cols } else { cols * 11 / 8 };
        let mut chunks = rows.div_ceil((CHUNK_BYTES / row_bytes).clamp(48, 132));
        // Threads that share a chunk each prepare it. Rows of their own are cheaper, where there are
        // enough to pay for each thread decoding all the weights.
        if rows >= 48 * threads || tasks < threads {
            chunks = chunks.next_multiple_of(threads);
        }
        // Twelve rows are whole tiles on every kernel.
        let chunk_rows = rows.div_ceil(chunks).next_multiple_of(if chunks <= threads { 4 } else { 12 });

        let mut pixels = [None; SPANS.len()];
        for (span, scratch) in SPANS.into_iter().zip(pixel_scratch) {
            if used[form(span)] && input.window.taps() > 1 && input.used.len().is_multiple_of(span) {
                pixels[form(span)] = Some(quantize_pixels(team, kernel, input, span, scratch));
            }
        }
        Plan { kernel, input, products, outputs, rows, chunk_rows, work, pixels }
    }

    fn tasks_per_chunk(&self) -> usize {
        self.products.iter().map(Product::tasks).sum()
    }

    fn run(&self, team: &Team) {
        team.run(self.rows.div_ceil(self.chunk_rows) * self.tasks_per_chunk(), self.work, &|tasks| {
            WORKSPACE.with_borrow_mut(|workspace| self.kernel.run(Worker { plan: self, tasks, workspace }));
        });
    }
}

fn quantize_pixels<'a>(team: &Team, kernel: Kernel, input: &Input, span: usize, scratch: &'a mut Scratch) -> &'a [u8] {
    let input = Input { window: Window::POINT, ..input.clone() };
    let tiling = Tiling { span, steps: input.cols() / span, tile_rows: 1 };
    let out = scratch.take(tiling.bytes(input.rows()));
    team.rows(out, tiling.bytes(1), 16, &|first, out| {
        let rows = first..first + out.len() / tiling.bytes(1);
        WORKSPACE.with_borrow_mut(|space| {
            kernel.run(Quantize { input: &input, rows, tiling, gather: &mut space.chunk.gather, out })
        });
    });
    out
}

/// One thread's scratch.
#[derive(Default)]
struct Workspace {
    chunk: Chunk,
    weights: Scratch,
    sums: [Scratch; 2],
}

/// One panel's share of a task. `out` has rows of [`WIDTH`].
struct PanelJob<'a> {
    weights: &'a Packed,
    panel: usize,
    rows: usize,
    scratch: &'a mut Scratch,
    out: &'a mut [f32],
    destination: Destination,
}

/// Where a panel's first row of results will go. The rows lie too far apart for the processor to see
/// them coming, so each tile asks for its own as it starts.
#[derive(Clone, Copy)]
struct Destination {
    start: *const f32,
    stride: usize,
}

impl Destination {
    #[inline(always)]
    fn prefetch<S: Simd>(&self, rows: std::ops::Range<usize>) {
        for row in rows {
            for line in (0..S::PANEL).step_by(16) {
                prefetch(self.start.wrapping_add(row * self.stride + line).cast());
            }
        }
    }
}

struct Worker<'a, 'b> {
    plan: &'a Plan<'a>,
    tasks: &'a mut Tasks<'b>,
    workspace: &'a mut Workspace,
}

impl Job for Worker<'_, '_> {
    type Output = ();

    fn run<S: Simd>(self, s: S) {
        let Worker { plan, tasks, workspace: Workspace { chunk, weights: scratch, sums } } = self;
        let per_chunk = plan.tasks_per_chunk();
        chunk.select(0..0);
        for task in tasks {
            let first_row = task / per_chunk * plan.chunk_rows;
            let rows = first_row..plan.rows.min(first_row + plan.chunk_rows);
            chunk.select(rows.clone());
            let (mut index, mut block) = (0, task % per_chunk);
            while block >= plan.products[index].tasks() {
                block -= plan.products[index].tasks();
                index += 1;
            }
            let product = &plan.products[index];
            let cols = block * WIDTH..product.main.weights.rows().min((block + 1) * WIDTH);
            let start = plan.outputs[index].as_ptr().wrapping_add(first_row * product.out_stride + product.out_offset);
            let mut sums = sums.each_mut().map(|sums| sums.take::<f32>(rows.len() * WIDTH));
            for (&Affine { weights, .. }, sums) in product.factors().zip(&mut sums) {
                for col in cols.clone().step_by(S::PANEL) {
                    let out = &mut sums[col - cols.start..];
                    let destination = Destination { start: start.wrapping_add(col), stride: product.out_stride };
                    let job = PanelJob { weights, panel: col / S::PANEL, rows: rows.len(), scratch, out, destination };
                    match weights.span() {
                        None => s.enter(FloatPanel { job, x: chunk.floats(s, plan.input) }),
                        Some(span) => {
                            let (x, tiling) = chunk.integers(s, plan.input, span, plan.pixels[form(span)]);
                            s.enter(IntegerPanel { job, x, tiling });
                        }
                    }
                }
            }
            let [sums, gate_sums] = sums;
            // No other task has these rows and columns of this output.
            s.enter(Epilogue { product, rows, cols, sums, gate_sums, out: &plan.outputs[index] });
        }
    }
}
